"""Checkpoints that survive a kill, and resume exactly. docs/checkpoints.md has the format."""

from nano_accel.checkpoint.contents import load, load_weights, save
from nano_accel.checkpoint.file import CheckpointError, DamagedError
from nano_accel.system.random_state import RandomState

__all__ = ["CheckpointError", "DamagedError", "RandomState", "load", "load_weights", "save"]
