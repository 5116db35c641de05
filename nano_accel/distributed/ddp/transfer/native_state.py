"""Finds the extension objects that a call has changed, such as a DataFrame's block manager.

Their state shows only in their pickles, and can't be set in place. One that has changed goes back
as a new object, which takes the old one's place under each attribute and global that names it.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

from nano_accel.system import object_graph, random_state

# Their instances are sent, and written back, by rules of our own.
_KNOWN_PACKAGES = frozenset({*sys.stdlib_module_names, "torch"})
_CONTAINERS = (tuple, list, dict)


class NativeStates:
    """The digests of the extension objects among `objects`. `sent` has the ids of all arrivals."""

    def __init__(self, objects: Iterable[Any], sent: Container[int]) -> None:
        self._sent = sent
        self._digests = [(each, self._digest(each)) for each in objects if _is_watched(each)]

    def changed(self) -> dict[int, Any]:
        return {id(each): each for each, old in self._digests if self._digest(each) != old}

    def _digest(self, value: Any) -> bytes | None:
        digest = hashlib.sha1(usedforsecurity=False)
        try:
            _OwnPickler(types.SimpleNamespace(write=digest.update), self._sent).dump(value)
        except Exception:
            return None
        return digest.digest()


class _OwnPickler(pickle.Pickler):
    """Leaves out the objects whose changes are written back by themselves."""

    def __init__(self, file: Any, sent: Container[int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._sent = sent

    def persistent_id(self, value: Any) -> int | None:
        is_own = id(value) not in self._sent or type(value) in _CONTAINERS or _is_watched(value)
        return None if is_own else id(value)


def reduce(value: Any) -> Any:
    """With copies of its containers: the caller's own are not yet changed when it is rebuilt."""
    return _copied(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in _CONTAINERS else value


def _is_watched(value: Any) -> bool:
    kind: Any = type(value)
    return _is_mutable_extension(kind) and not random_state.is_generator(value)


@functools.lru_cache(maxsize=512)
def _is_mutable_extension(kind: type) -> bool:
    native = [base for base in kind.__mro__ if object_graph.has_native_state(base)]
    if not native or native[-1] is getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    hashed_by_value = kind.__hash__ not in (None, object.__hash__)
    return not hashed_by_value and native[-1].__module__.partition(".")[0] not in _KNOWN_PACKAGES
