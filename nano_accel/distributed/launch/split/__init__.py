"""Split mode's own workers, which get stages and tensors and none of the user's code."""
