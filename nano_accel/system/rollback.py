"""Undoes a dry run: what it changed in objects, in their memory and in the generators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import random_state
from nano_accel.system.snapshot import Snapshot


class Rollback:
    """The shallow state of `objects`, the contents of `memory`, and the global generators."""

    def __init__(self, objects: Iterable[Any], memory: Iterable[Any] = ()) -> None:
        self._snapshot, self._random_states = Snapshot(objects), random_state.get()
        self._copies: dict[int, tuple[Any, Any]] = {}
        for each in memory:
            self.save(each)

    def save(self, memory: Any) -> None:
        """Copies a tensor or an array before its first write. Later calls keep that copy."""
        if id(memory) not in self._copies:
            self._copies[id(memory)] = memory, _copy(memory)

    def restore(self) -> None:
        """It may be called again, and always goes back to the same state."""
        self._snapshot.restore()
        random_state.put(self._random_states)
        for now, old in [pair for pair in self._copies.values() if not _is_equal(*pair)]:
            if isinstance(now, Tensor):
                now.data.copy_(old)
            else:
                now[...] = old


def _copy(memory: Any) -> Any:
    return memory.detach().clone() if isinstance(memory, Tensor) else memory.copy()


def _is_equal(now: Any, old: Any) -> bool:
    return torch.equal(now, old) if isinstance(now, Tensor) else now.tobytes() == old.tobytes()
