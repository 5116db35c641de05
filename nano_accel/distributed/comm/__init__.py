"""How workers talk to each other: a `Group`, with shared memory or gloo behind it."""
