"""What `python -m nano_accel` does."""
