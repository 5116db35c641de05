"""Runs a call in warm worker processes, and brings its results back.

caller.py is one side of a call and worker.py the other. pool.py starts the workers, pickling.py
and spans.py carry objects to them, and writeback.py carries the changes home.
"""

from nano_accel.config import Config
from nano_accel.launch.caller import run, shutdown

__all__ = ["is_needed", "run", "settled", "shutdown"]


def settled(config: Config) -> Config:
    """`config` with the process count of the outside launcher, if there is one."""
    return config


def is_needed(config: Config) -> bool:
    return config.num_processes > 1
