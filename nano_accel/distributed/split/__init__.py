"""Split mode, which shards a model call's batch, and the parts that whole-batch mode also uses."""
