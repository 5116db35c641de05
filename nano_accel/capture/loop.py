"""Decides which of a loop's steps run by a plan.

The two ways round differently, so that follows from the steps' count and from a tuning choice, and
never from the clock alone. The owner's notes have the counts, so a checkpoint carries them.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref
from typing import Any

import torch
from torch import nn

from nano_accel.autotune import Tuner
from nano_accel.capture.frame import Frame
from nano_accel.capture.trace import Trace
from nano_accel.graph.thread_state import ThreadState
from nano_accel.system.backend_flags import BackendFlags

Owner = nn.Module | torch.optim.Optimizer
PLAN, NO_PLAN = CHOICES = "plan", "no plan"
# Learning a step takes as long as about so many do. A loop that has had them is likely to go on.
_FIRST_WAIT = 16
# So many steps run by a plan before their time is compared with that of the last ones without.
_TRIAL = 8
# Steps that a plan may have to learn or to give up: at first, and then one in so many.
_FREE_SETBACKS, _STEPS_FOR_A_SETBACK = 3, 32
_MOST_WAITS = 8
# In all the plans of one owner.
_MOST_BYTES = 128 << 20
_NEVER = 1 << 40
_WAIT = "steps before a plan for"


@dataclasses.dataclass
class Plan:
    trace: Trace = dataclasses.field(default_factory=Trace)
    # What it was learned under.
    state: ThreadState = dataclasses.field(default_factory=ThreadState)
    threads: int = dataclasses.field(default_factory=torch.get_num_threads)
    # Those that no step is running in. Several threads may have one each.
    frames: list[Frame] = dataclasses.field(default_factory=list)
    steps: int = 0
    setbacks: int = 0

    def frame(self) -> Frame:
        if not self.frames:
            return Frame(self.trace)
        (own := self.frames.pop()).reclaim()
        return own

    @property
    def can_bear_setbacks(self) -> bool:
        return self.setbacks <= _FREE_SETBACKS + self.steps // _STEPS_FOR_A_SETBACK


class _Lasting:
    """A decorated function may be a single step, so this outlives the accelerated call."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.seconds: dict[str, Any] = {way: collections.deque(maxlen=4) for way in CHOICES}


_lasting: weakref.WeakKeyDictionary[Owner, dict[Any, _Lasting]] = weakref.WeakKeyDictionary()


def forget() -> int:
    """Has every plan learned anew, and gives their number."""
    planned = [each for own in _lasting.values() for each in own.values() if each.plan]
    for each in planned:
        each.plan = None
    return len(planned)


class Loop:
    """The steps that begin with one kind of call of one model, or with `zero_grad`."""

    def __init__(self, owner: Owner, kind: Any, notes: dict[Any, Any], tuner: Tuner) -> None:
        self._kinds = _lasting.setdefault(owner, {})
        self._own = self._kinds.setdefault(kind, _Lasting())
        self._notes, self._tuner = notes, tuner
        self._name = f"step of {type(owner).__name__:.60} on {sum(kind[2:])} values".replace(
            "/", ""
        )
        # Below zero, the first counts the steps that have run by the plan.
        self._wait, self._pause = f"{_WAIT} {kind}", f"last pause for {kind}"
        self._gains = f"our kernels gain on {kind}"
        # Where a model has many sizes, each is less likely to come often.
        others = sum(str(key).startswith(_WAIT) for key in notes)
        notes.setdefault(self._wait, _FIRST_WAIT * min(1 + others, _MOST_WAITS))

    @property
    def is_waiting(self) -> bool:
        return self._notes[self._wait] > 0

    @property
    def kernels_gain(self) -> bool:
        return bool(self._notes.get(self._gains))

    def room(self) -> int:
        plans = (each.plan for each in self._kinds.values())
        return _MOST_BYTES - sum(each.trace.kept_bytes for each in plans if each is not None)

    def plan(self) -> Plan | None:
        """The one that it has, if that still holds."""
        own = self._own.plan
        if own is None or own.threads != torch.get_num_threads():
            return None
        return own if own.state.flags == BackendFlags.now() else None

    def new_plan(self) -> Plan:
        self._own.plan = Plan()
        return self._own.plan

    def waited(self, seconds: float, kernels_gain: bool) -> None:
        self._notes[self._wait] -= 1
        self._notes[self._gains] = int(kernels_gain)  # a checkpoint carries only numbers
        self._own.seconds[NO_PLAN].append(seconds)

    def ran(self, plan: Plan, seconds: float | None) -> bool:
        """Whether the plan stays. `seconds` is None for a step that was learned."""
        plan.steps += 1
        if (count := -self._notes[self._wait]) >= _TRIAL:
            return True
        self._notes[self._wait], times = -count - 1, self._own.seconds
        times[PLAN].extend([] if seconds is None else [seconds])
        key = f"{self._name}, of {len(plan.trace.calls)} calls"
        if count + 1 < _TRIAL:
            self._tuner.watch(key, CHOICES)
        elif self._tuner.choose(key, CHOICES, self._faster) == NO_PLAN:
            self.rest(True)
            return False
        return True

    def _faster(self) -> str:
        times = self._own.seconds
        return min(CHOICES, key=lambda way: min(times[way])) if all(times.values()) else PLAN

    def rest(self, is_for_good: bool) -> None:
        """Each pause is longer than the last, unless the plan has paid for itself."""
        plan, self._own.plan = self._own.plan, None
        pause = 4 * self._notes.get(self._pause, 0) + 8 * _FIRST_WAIT
        if plan is not None and plan.steps >= 2 * _STEPS_FOR_A_SETBACK * _FREE_SETBACKS:
            pause = _FIRST_WAIT
        self._notes[self._pause], self._notes[self._wait] = pause, _NEVER if is_for_good else pause
