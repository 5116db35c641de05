"""Collectives (`Group`), and the transports beneath them: shared memory, TCP and gloo."""
