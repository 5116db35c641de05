"""Decides which of two ways runs a model faster, on the user's own steps.

The two ways round differently, so the steps that take each must not depend on the clock. They
follow from the step's number and from tuning choices, and a repeated run has its trial again.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import ClassVar

from nano_accel.autotune.tuner import Tuner

IN_TURN = "both in turn"


class Trial:
    """For one model, in one mode, on inputs of about one size. A subclass has the rules."""

    usual: ClassVar[str]
    rival: ClassVar[str]
    # Before each of these steps it decides, if one way is faster by that factor. The first decides
    # whether to try the rival at all, and the last in any case.
    margins: ClassVar[Mapping[int, float | None]]
    rivals_steps: ClassVar[tuple[int, ...]]
    # The rival's times count so many times.
    handicap: ClassVar[float] = 1.0
    # The first decision may put the rest off by one of these numbers of steps.
    delays: ClassVar[tuple[int, ...]] = ()

    def __init__(self, key: str) -> None:
        self.key, self._choices = key, (self.usual, self.rival, IN_TURN)
        self.later = {f"{IN_TURN} after {steps} steps": steps for steps in self.delays}
        self.restart(0)

    def restart(self, steps: int) -> None:
        """`steps` is how many it has had before, as in a run that is resumed."""
        self.steps, self.choice, self._decided, self._delay = steps, IN_TURN, 0, 0
        # Seconds for each call of the model. The first step, which tunes, is left out.
        self.times: dict[bool, list[float]] = {False: [], True: []}
        self.in_kernels = 0.0

    def is_rivals_turn(self, tuner: Tuner) -> bool:
        """In the coming step."""
        for number, margin in self.margins.items():
            step = number if margin is None else number + self._delay
            choices = *self._choices, *(self.later if margin is None else ())
            if self.choice != IN_TURN or step <= self._decided:
                continue
            key = f"{self.key}, step {number}"
            if step > self.steps:
                if self._decided:
                    tuner.watch(key, choices)
                break
            if not (self.times[margin is not None] or tuner.knows(key, choices)):
                self.steps = self._decided  # its measurements were made in another process
                break
            measure = functools.partial(self._measured, margin)
            self.choice, self._decided = tuner.choose(key, choices, measure), step
            if self.choice in self.later:
                self.choice, self._delay = IN_TURN, self.later[self.choice]
        if self.choice == IN_TURN:
            return self._decided > 0 and self.steps - self._delay in self.rivals_steps
        return self.choice == self.rival

    def add(self, is_rivals: bool, seconds: float, in_kernels: float) -> None:
        if self.steps:
            self.times[is_rivals].append(seconds)
            self.in_kernels += in_kernels
        self.steps += 1

    def lead(self) -> float | None:
        """How many times as fast the usual way is. None until both have been timed."""
        usual, rival = self.times[False], self.times[True]
        return min(rival) / min(usual) if usual and rival else None

    def is_worth_trying(self) -> bool:
        return True

    def steps_to_wait(self) -> float:
        return 0

    def _measured(self, margin: float | None) -> str:
        if margin is None:
            if not self.is_worth_trying():
                return self.usual
            wait = min(self.steps_to_wait(), max(self.delays, default=0))
            return next(name for name, n in {IN_TURN: 0, **self.later}.items() if n >= wait)
        lead = (self.lead() or 1.0) * self.handicap
        if lead >= margin:
            return self.usual
        return self.rival if lead * margin < 1 else IN_TURN
