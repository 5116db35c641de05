"""Split mode, which shards a model call's batch, and what DDP mode shares with it."""
