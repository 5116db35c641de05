"""Times nano_accel beside its peers. Run `python -m benchmarks --help`."""
