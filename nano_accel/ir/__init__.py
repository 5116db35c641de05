"""What a plan computes, as plain data."""
