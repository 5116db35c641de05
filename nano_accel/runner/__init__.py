"""A training loop for those who would rather not write one. docs/runner.md is its manual."""

from nano_accel.runner.callbacks import Run
from nano_accel.runner.history import History
from nano_accel.runner.runner import Runner
from nano_accel.runner.train_step import NonFiniteError

__all__ = ["History", "NonFiniteError", "Run", "Runner"]
