"""Lion and Lamb, their base class, and functions for the state of any optimizer."""

from nano_accel.optim.counting import global_step
from nano_accel.optim.first_state import preinitialize
from nano_accel.optim.lamb import Lamb
from nano_accel.optim.lion import Lion
from nano_accel.optim.optimizer import Optimizer
from nano_accel.optim.state import to

__all__ = ["Lamb", "Lion", "Optimizer", "global_step", "preinitialize", "to"]
