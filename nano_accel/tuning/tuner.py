"""The choices of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from nano_accel.comm.group import Group
from nano_accel.tuning import cache


def magnitude(size: int) -> int:
    """The power of two at or above `size`. Sizes that vary from batch to batch share a choice."""
    return 1 << max(size - 1, 0).bit_length()


class Tuner:
    """Outside `measuring` it gives the first option."""

    def __init__(self) -> None:
        # What it has answered, for the report too.
        self.answers: dict[str, str] = {}
        self._measures = False
        self._fixed: Mapping[str, str] | None = None
        self._prepares = False

    @contextlib.contextmanager
    def measuring(self, group: Group | None) -> Iterator[bool]:
        """Yields whether new choices take effect in this call.

        Workers that share the cache agree through it. Otherwise all follow what worker 0 has
        cached, and it measures what is missing for the next call.
        """
        if group is not None and not group.alone and not self.answers:
            caches = set(group.meet("agreeing on tuning choices", cache.identity()))
            if len(caches) > 1 or None in caches:
                self._fixed = group.from_main(cache.choices(), "agreeing on tuning choices")
                self._prepares = group.rank == 0
        self._measures = True
        cache.listeners.append(self.answers)
        try:
            yield self._fixed is None
        finally:
            self._measures = False
            cache.listeners[:] = [each for each in cache.listeners if each is not self.answers]

    def choose(self, question: str, options: Sequence[str], measure: Callable[[], str]) -> str:
        if not self._measures:
            return options[0]
        question = f"{question}, {torch.get_num_threads()} threads"
        answer = self.answers.get(question)
        if answer is None:
            if self._fixed is None or self._prepares:
                answer = cache.look_up(question) or cache.publish(question, measure())
            if self._fixed is not None:
                answer = self._fixed.get(question)
            answer = self.answers[question] = answer or options[0]
        return answer if answer in options else options[0]
