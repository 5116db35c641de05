"""Several processes: collectives, the two data modes, and launching the workers."""
