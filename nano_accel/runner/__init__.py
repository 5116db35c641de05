"""A training loop for those who would rather not write one. docs/runner.md is its manual."""

from nano_accel.runner.history import History
from nano_accel.runner.hooks import Run
from nano_accel.runner.runner import Runner
from nano_accel.runner.stepping import NonFiniteError

__all__ = ["History", "NonFiniteError", "Run", "Runner"]
