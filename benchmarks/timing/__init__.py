"""How a job is timed: each contender has its own processes, and they take turns."""
