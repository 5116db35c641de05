"""What goes from a `Runner` into its accelerated function, and is written back from it."""

from __future__ import annotations

import dataclasses
from typing import Any

from nano_accel.runner.display import Style
from nano_accel.runner.feed import Position
from nano_accel.runner.history import History
from nano_accel.runner.options import Settings
from nano_accel.runner.signals import Signals


@dataclasses.dataclass
class Progress:
    """What a runner keeps from one call to the next."""

    # A checkpoint is loaded once. After that, the objects in memory are the newer ones.
    has_weights: bool = False
    has_begun: bool = False
    global_step: int = 0
    position: Position = dataclasses.field(default_factory=Position)
    scaler: dict[str, Any] | None = None
    # The `checkpoint_path` that the run began with.
    origin: str | None = None
    damaged: set[Any] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Call:
    settings: Settings
    progress: Progress
    style: Style
    signals: Signals
    own_batches: bool
    # Whether the loader is the iterator that the last call read.
    goes_on_reading: bool = False
    history: History = dataclasses.field(default_factory=History)
    # The signal that ended training, or 0 if only the caller knows which it was.
    signal: int | None = None
