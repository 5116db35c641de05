"""The choices of one call."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from nano_accel.comm.group import Group
from nano_accel.tuning import cache, contention


def magnitude(size: int) -> int:
    """The power of two at or above `size`. Sizes that vary from batch to batch share a choice."""
    return 1 << max(size - 1, 0).bit_length()


class Tuner:
    """Outside `measuring` it gives the first option."""

    def __init__(self) -> None:
        # What it has answered to each question, for the report.
        self.answers: dict[str, str] = {}
        self._chosen: dict[str, str] = {}
        # The call's processes on this host, once they have met.
        self._workers: list[int] = []
        self._measures = False
        self._fixed: Mapping[str, str] | None = None
        self._prepares = False

    @contextlib.contextmanager
    def measuring(self, group: Group | None) -> Iterator[bool]:
        """Yields whether new choices take effect in this call.

        Workers that share the cache agree through it. Otherwise all follow what worker 0 has
        cached, and it measures what is missing for the next call.
        """
        if group is not None and not group.alone and not self._workers:
            own = cache.identity(), socket.gethostname(), os.getpid()
            notes = group.meet("agreeing on tuning choices", own)
            self._workers = [pid for _, host, pid in notes if host == own[1]]
            caches = {identity for identity, _, _ in notes}
            if len(caches) > 1 or None in caches:
                self._fixed = group.from_main(cache.choices(), "agreeing on tuning choices")
                self._prepares = group.rank == 0
        self._measures = True
        cache.listeners.append(self._chosen)
        try:
            yield self._fixed is None
        finally:
            self._measures = False
            cache.listeners[:] = [each for each in cache.listeners if each is not self._chosen]

    def choose(self, question: str, options: Sequence[str], measure: Callable[[], str]) -> str:
        if not self._measures:
            return options[0]
        question = f"{question}, {torch.get_num_threads()} threads"
        key = f"{question}, among {'|'.join(options)}"
        answer = self._chosen.get(key)
        if answer is None:
            if self._fixed is None or self._prepares:
                answer = cache.look_up(key) or self._measure(key, measure)
            if self._fixed is not None:
                answer = self._fixed.get(key)
            if answer is None or answer not in options:
                answer = options[0]
            self._chosen[key] = self.answers[question] = answer
        return answer

    def _measure(self, key: str, measure: Callable[[], str]) -> str:
        watch = contention.Watch(self._workers)
        answer = measure()
        return cache.publish(key, answer, provisional=watch.was_busy())
