"""The nodes of one call, or of a backward pass, ready to launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nano_accel.ir.nodes import Bernoulli, Buffer, Callback, Node, Opaque
from nano_accel.runtime.segments import Native, Segment

_ALIGNMENT = 64


class Routine:
    """`made` has the numbers of the buffers that it brings into being."""

    def __init__(self, nodes: Sequence[Node], buffers: Sequence[Buffer], made: range) -> None:
        self.parts: list[Segment | Bernoulli | Opaque | Callback] = []
        for is_native, run in itertools.groupby(nodes, lambda node: isinstance(node, Native)):
            own: list[Any] = [*run]
            self.parts += [Segment(own)] if is_native else own
        # Those that get memory of their own. The temporary ones have offsets in an arena.
        self.owned = [n for n in made if buffers[n].slot is None and not buffers[n].is_temporary]
        self.offsets: dict[int, int] = {}
        self.arena_bytes = 0
        self._lay_out(nodes, buffers)

    def _lay_out(self, nodes: Sequence[Node], buffers: Sequence[Buffer]) -> None:
        """Each takes the memory of the last one of its size that has ended."""
        uses = [sorted({x.buffer for x in (*node.reads, *node.writes)}) for node in nodes]
        ends = {number: place for place, used in enumerate(uses) for number in used}
        free: dict[int, list[int]] = {}
        for place, used in enumerate(uses):
            sizes = {n: buffers[n].nbytes for n in used if buffers[n].is_temporary}
            for number in [each for each in sizes if each not in self.offsets]:
                waiting = free.get(sizes[number])
                self.offsets[number] = waiting.pop() if waiting else self._grow(sizes[number])
            for number, size in sizes.items():
                if ends[number] == place:
                    free.setdefault(size, []).append(self.offsets[number])

    def _grow(self, size: int) -> int:
        start = self.arena_bytes
        self.arena_bytes += (size // _ALIGNMENT + 1) * _ALIGNMENT
        return start
