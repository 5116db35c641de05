"""Decides whether a model runs faster with us or without, on the user's own steps.

The two ways round differently, so the steps that take each must not depend on the clock. They
follow from the step's number and from tuning choices, and a repeated run has its trial again.
"""

from __future__ import annotations

import functools

from nano_accel.autotune.tuner import Tuner

ACCELERATED, PLAIN, IN_TURN = CHOICES = "accelerated", "plain", "both in turn"
# Before each of these steps it decides, if one way is faster by that factor. The first decides
# whether to try plain at all, and the last in any case.
_MARGINS = {3: None, 5: 1.3, 9: 1.15, 15: 1.0}
# Plain's first step makes oneDNN's primitives and takes new memory, so a second one follows it.
_PLAIN_STEPS = 3, 4, 6, 8, 10, 12, 14
# A model that spends this share of its time in our kernels is not tried without them.
_LEAST_IN_KERNELS = 0.5
# The smaller share is enough where they take so many seconds a call, and a trial is costly.
_LEAST_IN_LONG_KERNELS, _LONG_SECONDS = 0.25, 0.05


class Trial:
    """For one model, in one mode, on inputs of about one size."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.restart(0)

    def restart(self, steps: int) -> None:
        """`steps` is how many it has had before, as in a run that is resumed."""
        self.steps, self.choice, self._decided = steps, IN_TURN, 0
        # Seconds for each call of the model. The first step, which tunes, is left out.
        self._times: dict[bool, list[float]] = {False: [], True: []}
        self._in_kernels = 0.0

    def is_plain(self, tuner: Tuner) -> bool:
        """In the coming step."""
        for step, margin in _MARGINS.items():
            if self.choice != IN_TURN or step <= self._decided:
                continue
            key = f"{self.key}, step {step}"
            if step > self.steps:
                if self._decided:
                    tuner.watch(key, CHOICES)
                break
            if not (self._times[margin is not None] or tuner.knows(key, CHOICES)):
                self.steps = self._decided  # its measurements were made in another process
                break
            measure = functools.partial(self._measured, margin)
            self.choice, self._decided = tuner.choose(key, CHOICES, measure), step
        if self.choice == IN_TURN:
            return self._decided > 0 and self.steps in _PLAIN_STEPS
        return self.choice == PLAIN

    def add(self, is_plain: bool, seconds: float, in_kernels: float) -> None:
        if self.steps:
            self._times[is_plain].append(seconds)
            self._in_kernels += in_kernels
        self.steps += 1

    def _measured(self, margin: float | None) -> str:
        ours, plain = self._times[False], self._times[True]
        if margin is None:
            is_long = self._in_kernels >= _LONG_SECONDS * len(ours)
            least = _LEAST_IN_LONG_KERNELS if is_long else _LEAST_IN_KERNELS
            return ACCELERATED if self._in_kernels >= least * sum(ours) else IN_TURN
        ratio = min(plain) / min(ours or plain)
        if ratio >= margin:
            return ACCELERATED
        return PLAIN if ratio * margin < 1 else IN_TURN
