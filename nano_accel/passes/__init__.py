"""Passes: changes to a job that last as long as the call. docs/passes.md shows how to add one."""

from nano_accel.engine.job import Job
from nano_accel.passes.interface import Pass
from nano_accel.passes.registry import register_pass

__all__ = ["Job", "Pass", "register_pass"]
