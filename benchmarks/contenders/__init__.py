"""Who is timed: nano_accel, and its peers at their best."""
