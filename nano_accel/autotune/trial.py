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

    def __init__(self, key: str) -> None:
        self.key, self._choices = key, (self.usual, self.rival, IN_TURN)
        self.restart(0)

    def restart(self, steps: int) -> None:
        """`steps` is how many it has had before, as in a run that is resumed."""
        self.steps, self.choice, self._decided = steps, IN_TURN, 0
        # Seconds for each call of the model. The first step, which tunes, is left out.
        self.times: dict[bool, list[float]] = {False: [], True: []}
        self.in_kernels = 0.0

    def is_rivals_turn(self, tuner: Tuner) -> bool:
        """In the coming step."""
        for step, margin in self.margins.items():
            if self.choice != IN_TURN or step <= self._decided:
                continue
            key = f"{self.key}, step {step}"
            if step > self.steps:
                if self._decided:
                    tuner.watch(key, self._choices)
                break
            if not (self.times[margin is not None] or tuner.knows(key, self._choices)):
                self.steps = self._decided  # its measurements were made in another process
                break
            measure = functools.partial(self._measured, margin)
            self.choice, self._decided = tuner.choose(key, self._choices, measure), step
        if self.choice == IN_TURN:
            return self._decided > 0 and self.steps in self.rivals_steps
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

    def _measured(self, margin: float | None) -> str:
        if margin is None:
            return IN_TURN if self.is_worth_trying() else self.usual
        lead = (self.lead() or 1.0) * self.handicap
        if lead >= margin:
            return self.usual
        return self.rival if lead * margin < 1 else IN_TURN
