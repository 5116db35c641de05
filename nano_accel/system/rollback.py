"""Undoes a dry run: what it changed in objects, in their memory and in the generators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.system import random_state
from nano_accel.system.snapshot import Change, Snapshot


class Effects(NamedTuple):
    """What a rollback has undone."""

    changes: list[Change]
    # Each tensor or array that was written to, with its new contents.
    writes: list[tuple[Any, Any]]
    generators: random_state.States


class Rollback:
    """The shallow state of `objects`, the contents of `memory`, and the global generators.

    `only_torch` leaves out Python's and NumPy's generators, which are slow to read.
    """

    def __init__(
        self, objects: Iterable[Any], memory: Iterable[Any] = (), *, only_torch: bool = False
    ) -> None:
        self._snapshot = Snapshot(objects)
        self._generators = {"torch": torch.default_generator} if only_torch else None
        self.random_states = random_state.get(self._generators)
        self._copies: dict[int, tuple[Any, Any]] = {}
        for each in memory:
            self.save(each)

    def save(self, memory: Any) -> None:
        """Copies a tensor or an array before its first write. Later calls keep that copy."""
        if id(memory) not in self._copies:
            self._copies[id(memory)] = memory, _copy(memory)

    def restore(self) -> Effects:
        """It may be called again, and always goes back to the same state."""
        changes, states = self._snapshot.restore(), random_state.get(self._generators)
        random_state.put(self.random_states, self._generators)
        written = [(now, old) for now, old in self._copies.values() if not _is_equal(now, old)]
        effects = Effects(changes, [(now, _copy(now)) for now, _ in written], states)
        for now, old in written:
            if isinstance(now, Tensor):
                now.data.copy_(old)
            else:
                now[...] = old
        return effects


def _copy(memory: Any) -> Any:
    return memory.detach().clone() if isinstance(memory, Tensor) else memory.copy()


def _is_equal(now: Any, old: Any) -> bool:
    return torch.equal(now, old) if isinstance(now, Tensor) else now.tobytes() == old.tobytes()
