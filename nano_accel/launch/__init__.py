"""Runs a call in warm worker processes, and brings its results back.

caller.py is one side of a call and worker.py the other. pool.py starts the workers, pickling.py
and spans.py carry objects to them, and writeback.py carries the changes home.
"""

from nano_accel.launch.caller import run, shutdown

__all__ = ["run", "shutdown"]
