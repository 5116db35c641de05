"""Embedding tables that are split by rows across the workers: the `shard_embeddings` pass."""
