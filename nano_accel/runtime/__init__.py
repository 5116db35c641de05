"""Gives the nodes of a plan their memory and their kernels, and runs them."""
