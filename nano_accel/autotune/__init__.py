"""Autotuning: chooses among candidates by timing them, once for each machine and shape."""

from nano_accel.autotune.cache import adopt, choices
from nano_accel.autotune.tuner import Tuner, magnitude, size_class, with_mode

__all__ = ["Tuner", "adopt", "choices", "magnitude", "size_class", "with_mode"]
