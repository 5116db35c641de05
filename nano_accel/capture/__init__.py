"""Learns a whole training step of a small model, and follows it in later steps."""
