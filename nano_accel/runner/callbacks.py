"""The user's hooks, and what they are shown."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nano_accel.config.validator import Setting

EVENTS = [
    *(
        f"on_{phase}{scope}_{edge}"
        for phase in ("train", "eval")
        for scope in ("", "_epoch", "_batch")
        for edge in ("start", "end")
    ),
    "on_checkpoint_saved",
]


@dataclasses.dataclass
class Run:
    """The one argument of every hook.

    >>> class StopEarly:
    ...     def on_eval_end(self, run):
    ...         if run.metrics["accuracy"] > 0.9:
    ...             run.stop()
    """

    model: nn.Module
    optimizer: Optimizer | None
    scheduler: Any
    global_step: int = 0
    epoch: int = 0
    batch: Any = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    checkpoint_path: Path | None = None
    stopping: bool = False

    def stop(self) -> None:
        """Ends training after the current step, with a checkpoint. Any one worker may ask."""
        self.stopping = True


def checked(setting: Setting) -> tuple[Any, ...]:
    several = isinstance(setting.value, (list, tuple))
    entries = setting.items() if several else [setting]
    for entry in entries:
        names = [
            n for n in dir(entry.value) if n[:3] == "on_" and callable(getattr(entry.value, n))
        ]
        if isinstance(entry.value, type) or not names:
            raise entry.refused(f"an object with any of the methods {', '.join(EVENTS)}")
        for name in names:
            dataclasses.replace(entry, value=name).choice("hook method", EVENTS)
    return tuple(entry.value for entry in entries)


class Hooks:
    def __init__(self, hooks: Sequence[Any], run: Run) -> None:
        self.run = run
        self._methods = {
            event: [getattr(hook, event) for hook in hooks if callable(getattr(hook, event, None))]
            for event in EVENTS
        }
        self._stateful: dict[str, Any] = {}
        for hook in hooks:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                name = type(hook).__name__
                while name in self._stateful:
                    name += "'"
                self._stateful[name] = hook

    def fire(self, event: str) -> None:
        for method in self._methods[event]:
            method(self.run)

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, hook in self._stateful.items():
            if name in state:
                hook.load_state_dict(state[name])
