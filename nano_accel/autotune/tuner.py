"""The choices of one call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.autotune import cache, contention
from nano_accel.system import native_library, torch_private
from nano_accel.system.patching import patched


def magnitude(size: int) -> int:
    """The power of two at or above `size`. Sizes that vary from batch to batch share a choice."""
    return 1 << max(size - 1, 0).bit_length()


def size_class(size: int, *bounds: int) -> str:
    """For a size that changes which candidate is fastest only near those bounds."""
    return next((f"up to {bound}" for bound in bounds if size <= bound), f"over {bounds[-1]}")


def with_mode(key: str, operands: Sequence[object]) -> str:
    """A candidate may be the fastest with a backward pass, and not without."""
    learns = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
    mode = "training" if learns and torch.is_grad_enabled() else "inference"
    return f"{key.replace('torch.', '')}, {mode}"


def _names(key: str, candidates: Sequence[str]) -> tuple[str, str]:
    """A choice's name in the report, and in the cache."""
    label = f"{key}, {torch.get_num_threads()} threads"
    return label, f"{label}, among {'|'.join(candidates)}"


class _Local(threading.local):
    repeated: dict[Any, str] | None = None


_local = _Local()


def repeating(choices: dict[Any, str]) -> contextlib.AbstractContextManager[None]:
    """Inside, each choice is noted in `choices`, and those there hold, even after their call."""
    return patched(_local, "repeated", choices)


class Tuner:
    """Outside `measuring` it gives the first candidate."""

    def __init__(self) -> None:
        # Its choice for each tuning key, for the report.
        self.choices: dict[str, str] = {}
        self._chosen: dict[str, str] = {}
        # The call's processes on this host, once they have met.
        self.workers: list[int] = []
        self._measures = 0
        self._watches: dict[str, contention.Watch] = {}
        self.fixed: Mapping[str, str] | None = None
        self._prepares = False
        # Calls a function, and counts its time for a part of the step.
        self.timed: Callable[..., Any] = lambda part, function, *args: function(*args)

    def share(self, workers: list[int], fixed: Mapping[str, str] | None, prepares: bool) -> None:
        """`workers` are the call's processes on this host, which don't make the machine busy.

        With `fixed` it gives only those choices. If it `prepares`, it measures what is missing
        for the next call.
        """
        self.workers, self.fixed, self._prepares = workers, fixed, prepares

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        self._measures += 1
        try:
            with cache.kept_current(self._chosen):
                yield
        finally:
            self._measures -= 1

    def knows(self, key: str, candidates: Sequence[str]) -> bool:
        """Whether `choose` would measure nothing."""
        _, key = _names(key, candidates)
        return key in self._chosen or cache.look_up(key) is not None

    def watch(self, key: str, candidates: Sequence[str]) -> None:
        """The times for that choice are taken from now on, and not when it is made."""
        name = _names(key, candidates)[1]
        if name not in self._watches and not self.knows(key, candidates):
            self._watches[name] = contention.Watch(self.workers)

    def repeat(self, key: str, candidates: Sequence[str], measure: Callable[[], str]) -> str:
        """`choose`, for a choice that `repeating` is to see."""
        if (repeated := _local.repeated) is None:
            return self.choose(key, candidates, measure)
        if (name := (key, *candidates)) not in repeated:
            with torch_private.undisturbed(), native_library.intercepted(None):  # by a tracer
                repeated[name] = self.choose(key, candidates, measure)
        return repeated[name]

    def would_repeat(self, choices: Mapping[Any, str]) -> bool:
        """Whether it makes those choices, which `repeating` has noted, without measuring."""

        def refuse() -> str:
            raise LookupError

        try:
            return all(self.choose(k, names, refuse) == own for (k, *names), own in choices.items())
        except LookupError:
            return False

    def choose(self, key: str, candidates: Sequence[str], measure: Callable[[], str]) -> str:
        if not self._measures:
            return candidates[0]
        label, key = _names(key, candidates)
        choice = self._chosen.get(key)
        if choice is None:
            if self.fixed is None or self._prepares:
                choice = cache.look_up(key) or self.timed("tuning", self._measure, key, measure)
            if self.fixed is not None:
                choice = self.fixed.get(key)
            if choice is None or choice not in candidates:
                choice = candidates[0]
            self._chosen[key] = self.choices[label] = choice
        return choice

    def _measure(self, key: str, measure: Callable[[], str]) -> str:
        watch = self._watches.pop(key, None) or contention.Watch(self.workers)
        with torch_private.without_saved_tensor_hooks():
            choice = measure()
        return cache.publish(key, choice, provisional=watch.was_busy())
