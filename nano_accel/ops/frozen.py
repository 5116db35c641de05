"""Keeps what is derived from a weight that does not change, such as its packed form.

Ask only for a weight that gets no gradient from the call. Nothing is kept for a weight that is
seen for the first time since it changed, so temporaries and moving averages take no room.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from nano_accel.system import copy_on_write
from nano_accel.system.patching import Shared

_MOST_BYTES = 256 << 20


@dataclasses.dataclass
class _Entry:
    """What is kept for one storage."""

    stamp: object
    forms: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)
    nbytes: int = 0
    # When it was last asked for, by `_clock`, and when each form was.
    asked: int = 0
    asked_for: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    refusals: Counter[Hashable] = dataclasses.field(default_factory=Counter)


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] | None = None
_clock = itertools.count(1)
# The storages of weights that are frozen only until training goes on.
_learning: list[weakref.ref[torch.UntypedStorage]] = []


def derived(weight: Tensor, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, or what it gave before for the same values and `key`. Never write to it.

    It must depend on nothing else, and must not be a view of the weight.
    """
    entry, key = _entry(weight), _place(weight, key)
    if entry is None or not (before := _ask(entry, key)):
        return make()
    if (form := entry.forms.get(key)) is None:
        form = make()
        if _make_room(form.nbytes, before):
            _keep(weight, entry, key, form)
    return form


def kept(
    weight: Tensor, key: Hashable, nbytes: int, make: Callable[[], Tensor], after: int = 1
) -> Tensor | None:
    """As `derived`, but None where the result, of `nbytes`, would not be kept.

    It is made only `after` that many calls have done without.
    """
    entry, key = _entry(weight), _place(weight, key)
    if entry is None:
        return None
    before = _ask(entry, key)
    if entry.refusals[key] < after:
        entry.refusals[key] += 1
    elif key not in entry.forms and _make_room(nbytes, before):
        _keep(weight, entry, key, make())
    return entry.forms.get(key)


def kept_bytes() -> int:
    return sum(entry.nbytes for entry in [*(_entries or {}).values()])


def forget_learning() -> None:
    """Before a training step, whose peak of memory must not include what evaluation has kept."""
    while _learning:
        if (storage := _learning.pop()()) is not None and (entries := _entries) is not None:
            entries.pop(storage, None)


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


def _ask(entry: _Entry, key: Hashable) -> int:
    """Gives when it was asked for before, or 0."""
    before = entry.asked_for.get(key, 0)
    entry.asked = entry.asked_for[key] = next(_clock)
    return before


def _make_room(nbytes: int, turn_start: int) -> bool:
    """Layers run in a cycle, so only what has missed a whole turn of it may go."""
    if kept_bytes() + nbytes <= _MOST_BYTES:
        return True
    for entry in [*(_entries or {}).values()]:
        if entry.nbytes and entry.asked < turn_start:
            entry.forms, entry.nbytes = {}, 0
    return kept_bytes() + nbytes <= _MOST_BYTES


def _keep(weight: Tensor, entry: _Entry, key: Hashable, form: Tensor) -> None:
    entry.forms[key] = form
    entry.nbytes += form.nbytes
    if weight.requires_grad:
        _learning.append(weakref.ref(weight.untyped_storage()))


@contextlib.contextmanager
def _keeping() -> Iterator[None]:
    global _entries
    _entries = weakref.WeakKeyDictionary()
    try:
        yield
    finally:
        _entries = None
        _learning.clear()
        copy_on_write.end_stamps()


# Forms are kept only while some call holds this: `with frozen.cache.held()`.
cache = Shared(_keeping)
