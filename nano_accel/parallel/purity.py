"""Tells whether loading some samples has drawn a random number or changed the dataset."""

from __future__ import annotations

import itertools
import pickle
import zlib
from typing import Any

from torch import Tensor

from nano_accel import generators, reach, torch_private
from nano_accel.parallel import trial

_MOST_OBJECTS = 300_000
# Memory up to the first size is copied, so a write can be undone. Up to the second it is read.
_COPIED_BYTES, _READ_BYTES = 1 << 20, 512 << 20


class Unwatchable(Exception):
    """The dataset is too large to be sure that loading leaves it alone."""


class Watch:
    """The state of everything that `roots` can reach, as it is now."""

    def __init__(self, *roots: Any) -> None:
        walk = reach.walk((("", root) for root in roots), lambda _: True)
        objects = [node for _, node in itertools.islice(walk, _MOST_OBJECTS)]
        self._tensors = [t for t in objects if isinstance(t, Tensor) and trial.is_dense(t)]
        arrays = [node for node in objects if trial.is_writable_array(node)]
        if len(objects) == _MOST_OBJECTS or sum(each.nbytes for each in arrays) > _READ_BYTES:
            raise Unwatchable
        self._changeable = {id(n) for n in objects if not isinstance(n, (tuple, frozenset))}
        self._snapshot = trial.snapshot_of(objects)
        self._versions = list(map(torch_private.version, self._tensors))
        memory = [*self._tensors, *arrays]
        self._copies = [(m, trial.copy_of(m)) for m in memory if m.nbytes <= _COPIED_BYTES]
        self._large_arrays = [each for each in arrays if each.nbytes > _COPIED_BYTES]
        self.start()

    def start(self) -> None:
        self._generators = generators.get()

    def has_drawn(self) -> bool:
        return pickle.dumps(self._generators) != pickle.dumps(generators.get())

    def has_changed(self) -> bool:
        if self._versions != list(map(torch_private.version, self._tensors)):
            return True
        is_same = all(trial.is_equal(now, old) for now, old in self._copies)
        return not is_same or bool(self._snapshot.changes())

    def mark_of_large_arrays(self) -> list[int]:
        """NumPy does not count its writes, and this is too slow for every batch."""
        return [zlib.crc32(each.ravel("K").view("uint8")) for each in self._large_arrays]

    def lends_to(self, batch: Any) -> bool:
        """Whether the loop could change the dataset through `batch`."""
        memory = {tensor.untyped_storage().data_ptr() for tensor in self._tensors}
        for _, node in reach.walk([("", batch)], lambda node: not isinstance(node, type)):
            if isinstance(node, Tensor):
                if not trial.is_dense(node) or node.untyped_storage().data_ptr() in memory:
                    return True
            elif not isinstance(node, type) and not self._changeable.isdisjoint(
                (id(node), id(getattr(node, "base", node)))
            ):
                return True
        return False

    def undo(self) -> bool:
        """False if a tensor that is too large to have been copied was written to."""
        generators.put(self._generators)
        self._snapshot.restore()
        for now, old in self._copies:
            if not trial.is_equal(now, old):
                trial.overwrite(now, old)
        written = zip(self._tensors, self._versions, strict=True)
        return all(t.nbytes <= _COPIED_BYTES or torch_private.version(t) == v for t, v in written)
