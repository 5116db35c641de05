"""Transforms of a plan's nodes: a list in, and a list that computes the same out."""
