"""Keeps what is derived from a weight that does not change, such as its packed form.

Ask only for a weight that gets no gradient from the call. Nothing is kept for a weight that is
seen for the first time since it changed, so temporaries and moving averages take no room.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from nano_accel.system import copy_on_write
from nano_accel.system.patching import Shared

# Nothing is evicted to make room: layers run in a cycle, so each would go just before its turn.
_MOST_BYTES = 256 << 20


@dataclasses.dataclass
class _Entry:
    """What is kept for one storage. A form that has been asked for only once is None."""

    stamp: object
    forms: dict[Hashable, Tensor | None] = dataclasses.field(default_factory=dict)
    nbytes: int = 0


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] | None = None


def derived(weight: Tensor, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, or what it gave before for the same values and `key`. Never write to it.

    It must depend on nothing else, and must not be a view of the weight.
    """
    entry, key = _entry(weight), _place(weight, key)
    if entry is None or _is_new(entry, key):
        return make()
    if (form := entry.forms[key]) is None:
        form = make()
        if _has_room(form.nbytes):
            _keep(entry, key, form)
    return form


def kept(weight: Tensor, key: Hashable, nbytes: int, make: Callable[[], Tensor]) -> Tensor | None:
    """As `derived`, but None where the result, of `nbytes`, would not be kept."""
    entry, key = _entry(weight), _place(weight, key)
    if entry is None or _is_new(entry, key):
        return None
    if entry.forms[key] is None and _has_room(nbytes):
        _keep(entry, key, make())
    return entry.forms[key]


def kept_bytes() -> int:
    return sum(entry.nbytes for entry in [*(_entries or {}).values()])


def _entry(weight: Tensor) -> _Entry | None:
    if (entries := _entries) is None:
        return None
    storage, stamp = weight.untyped_storage(), copy_on_write.stamp(weight)
    if stamp is None:
        entries.pop(storage, None)
        return None
    entry = entries.get(storage)
    if entry is None or entry.stamp != stamp:
        entry = entries[storage] = _Entry(stamp)
    return entry


def _place(weight: Tensor, key: Hashable) -> Hashable:
    return key, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def _is_new(entry: _Entry, key: Hashable) -> bool:
    is_new = key not in entry.forms
    entry.forms.setdefault(key)
    return is_new


def _has_room(nbytes: int) -> bool:
    return kept_bytes() + nbytes <= _MOST_BYTES


def _keep(entry: _Entry, key: Hashable, form: Tensor) -> None:
    entry.forms[key] = form
    entry.nbytes += form.nbytes


@contextlib.contextmanager
def _keeping() -> Iterator[None]:
    global _entries
    _entries = weakref.WeakKeyDictionary()
    try:
        yield
    finally:
        _entries = None
        copy_on_write.end_stamps()


# Forms are kept only while some call holds this: `with frozen.cache.held()`.
cache = Shared(_keeping)
