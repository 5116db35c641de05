"""Keeps what is derived from a weight that does not change, such as its transformed filters.

A checksum at each use tells whether it has, since memory can be written to past PyTorch. Nothing
is kept for values that are new, so temporaries and moving averages take no room.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from nano_accel.system import aliases, native_library
from nano_accel.system.patching import Shared

_MOST_BYTES = 256 << 20


@dataclasses.dataclass
class _Entry:
    checksum: int | None = None
    form: Tensor | None = None
    # When it was last asked for, by `_clock`.
    asked: int = 0


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Entry]] | None = None
_clock = itertools.count(1)


def kept(weight: Tensor, key: Hashable, nbytes: int, make: Callable[[], Tensor]) -> Tensor | None:
    """What `make()` gives for these values and `key`, or None if its `nbytes` are not kept.

    It must depend on nothing else, and must not be a view of the weight. Never write to it.
    """
    if (entries := _entries) is None:
        return None
    place = key, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    entry = entries.setdefault(weight.untyped_storage(), {}).setdefault(place, _Entry())
    before, entry.asked = entry.asked, next(_clock)
    if entry.form is None and not _make_room(nbytes, before):
        return None
    extent = aliases.extent(weight.shape, weight.stride()) * weight.element_size()
    if (checksum := native_library.call("checksum", weight, extent)) != entry.checksum:
        entry.form, entry.checksum = None, checksum
    elif entry.form is None:
        entry.form = make()
    return entry.form


def kept_bytes() -> int:
    return sum(form.nbytes for entry in _every_entry() if (form := entry.form) is not None)


def _every_entry() -> list[_Entry]:
    return [entry for views in [*(_entries or {}).values()] for entry in [*views.values()]]


def _make_room(nbytes: int, turn_start: int) -> bool:
    """Layers run in a cycle, so only what has missed a whole turn of it may go."""
    if kept_bytes() + nbytes <= _MOST_BYTES:
        return True
    for entry in _every_entry():
        if entry.asked < turn_start:
            entry.form = None
    return kept_bytes() + nbytes <= _MOST_BYTES


@contextlib.contextmanager
def _keeping() -> Iterator[None]:
    global _entries
    _entries = weakref.WeakKeyDictionary()
    try:
        yield
    finally:
        _entries = None


# Forms are kept only while some call holds this: `with frozen.cache.held()`.
cache = Shared(_keeping)
