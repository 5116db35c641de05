"""Embedding tables that are sharded by rows across the workers: the `shard_embeddings` pass."""
