"""Whole-batch mode, as in DDP, and what it takes to run the function in every worker."""
