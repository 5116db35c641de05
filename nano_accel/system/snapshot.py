"""Records the shallow state of objects, to undo a dry run or to repeat a worker's changes."""

from __future__ import annotations

import array
import collections
import enum
import io
import logging
import operator
import random
import types
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.system import object_graph, random_state, torch_private, usercode


class Absent(enum.Enum):
    """The value of a name that is not bound."""

    ABSENT = 0


class Names(NamedTuple):
    """Some of a module's globals, watched as one object."""

    namespace: usercode.Namespace
    names: Iterable[str]


class Change(NamedTuple):
    """One aspect of `owner` went from `old` to `new`. For named things, only the names changed."""

    owner: Any
    aspect: str
    old: Any
    new: Any


class Snapshot:
    def __init__(self, objects: Iterable[Any]) -> None:
        self._states = [
            (owner, aspect, _ASPECTS[aspect].read(owner))
            for owner in objects
            for aspect in _aspects_of(owner)
        ]

    def changes(self) -> list[Change]:
        found = []
        for owner, aspect, old in self._states:
            new = _ASPECTS[aspect].read(owner)
            if isinstance(old, dict):
                gone = Absent.ABSENT
                names = [n for n in old | new if old.get(n, gone) is not new.get(n, gone)]
                if names:
                    old, new = ({n: state.get(n, gone) for n in names} for state in (old, new))
                    found.append(Change(owner, aspect, old, new))
            elif not _ASPECTS[aspect].same(old, new):
                found.append(Change(owner, aspect, old, new))
        return found

    def bindings(self, ids: Container[int]) -> list[Change]:
        """The attributes and globals that are bound to one of these objects, as if just set."""
        named = ((owner, aspect) for owner, aspect, old in self._states if isinstance(old, dict))
        return [
            Change(owner, aspect, None, {name: value})
            for owner, aspect in named
            for name, value in _ASPECTS[aspect].read(owner).items()
            if id(value) in ids
        ]

    def restore(self) -> None:
        for change in self.changes():
            write(change.owner, change.aspect, change.old)


def write(owner: Any, aspect: str, state: Any) -> None:
    _ASPECTS[aspect].write(owner, state)


def _identical(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


class _Aspect(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]
    same: Callable[[Any, Any], bool] = _identical


_STATELESS = (
    types.ModuleType,
    types.MethodType,
    logging.Logger,
    enum.Enum,
    torch.UntypedStorage,
    random.SystemRandom,
)


def _aspects_of(owner: Any) -> list[str]:
    if type(owner) in object_graph.ATOMS or type(owner) is tuple or isinstance(owner, _STATELESS):
        return []
    if isinstance(owner, Names):
        return ["globals"]
    if isinstance(owner, type):
        return ["class"] if usercode.is_user_class(owner) else []
    if isinstance(owner, types.CellType):
        return ["cell"]
    aspects = ["attributes"] if type(owner).__dictoffset__ or hasattr(owner, "__slots__") else []
    if isinstance(owner, Tensor):
        aspects += ["data", "autograd", "hooks"]
    elif isinstance(owner, torch.nn.Module):
        aspects.append("type")  # lazy and parametrized modules change theirs
    elif isinstance(owner, (io.BytesIO, io.StringIO)):
        aspects.append("stream")
    elif isinstance(owner, dict):
        aspects.append("mapping")
    elif isinstance(owner, (list, set, collections.deque, bytearray)):
        aspects.append("items")
    elif isinstance(owner, array.array):
        aspects.append("numbers")
    elif type(owner).__name__ == "ndarray" and owner.dtype == object:
        aspects.append("objects")
    elif random_state.is_generator(owner):
        aspects.append("generator")
    return aspects


def _write_attributes(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
            if value is Absent.ABSENT:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, value)
        else:
            _bind(vars(owner), {name: value})


def _bind(namespace: dict[str, Any], state: dict[str, Any]) -> None:
    for name, value in state.items():
        if value is Absent.ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _write_class(owner: type, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if value is Absent.ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


def _read_cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _write_cell(cell: types.CellType, state: list[Any]) -> None:
    if state:
        cell.cell_contents = state[0]
    else:
        del cell.cell_contents


def _write_items(owner: Any, state: list[Any]) -> None:
    owner.clear()
    (owner.update if isinstance(owner, set) else owner.extend)(state)


def _write_mapping(owner: dict[Any, Any], state: list[Any]) -> None:
    # Not through the owner's class, whose `update` may count or refuse.
    base: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
    base.clear(owner)
    for key, value in zip(state[: len(state) // 2], state[len(state) // 2 :], strict=True):
        base.__setitem__(owner, key, value)


class _Data(NamedTuple):
    """Which memory a tensor views, and how. The contents of that memory are not part of it."""

    kind: type
    tensor: Tensor
    place: Any


def _read_data(owner: Tensor) -> _Data:
    data = owner.data
    if torch.nn.parameter.is_lazy(owner):
        place: Any = None
    elif data.layout is torch.strided and not data.is_nested:
        place = data.data_ptr(), data.shape, data.stride(), data.dtype
    else:
        place = torch_private.version(owner)
    return _Data(type(owner), data, place)


def _write_data(owner: Tensor, state: _Data) -> None:
    owner.data = state.tensor
    if type(owner) is not state.kind:
        owner.__class__ = state.kind  # a lazy parameter has been given its shape


def _read_autograd(owner: Tensor) -> list[Any]:
    # Reading `.grad` would set off an all-reduce that `no_sync` has deferred.
    return [owner.requires_grad, super(Tensor, owner).grad] if owner.is_leaf else []


def _write_autograd(owner: Tensor, state: list[Any]) -> None:
    if state and owner.is_leaf:
        if owner.requires_grad != state[0]:
            owner.requires_grad = state[0]
        owner.grad = state[1]


def _same_hooks(old: list[Any], new: list[Any]) -> bool:
    return all(a is b or not (a or b) for a, b in zip(old, new, strict=True))


def _read_stream(owner: Any) -> tuple[Any, ...]:
    return () if owner.closed else (owner.getvalue(), owner.tell())


def _write_stream(owner: Any, state: tuple[Any, ...]) -> None:
    if not state:
        owner.close()
    elif not owner.closed:
        owner.seek(0)
        owner.truncate()
        owner.write(state[0])
        owner.seek(state[1])


def _write_numbers(owner: Any, state: Any) -> None:
    owner[:] = state


def _write_objects(owner: Any, state: list[Any]) -> None:
    for place, value in enumerate(state):
        owner.flat[place] = value


_ASPECTS = {
    "attributes": _Aspect(object_graph.attributes, _write_attributes),
    "class": _Aspect(object_graph.class_attributes, _write_class),
    "globals": _Aspect(
        lambda owner: {n: owner.namespace[n] for n in owner.names if n in owner.namespace},
        lambda owner, state: _bind(owner.namespace, state),
    ),
    "cell": _Aspect(_read_cell, _write_cell),
    "items": _Aspect(list, _write_items),
    "mapping": _Aspect(lambda owner: [*owner.keys(), *owner.values()], _write_mapping),
    "generator": _Aspect(  # in a tuple, since a dict would be taken for named things
        lambda owner: (random_state.get_state(owner),),
        lambda owner, state: random_state.set_state(owner, *state),
        random_state.same,
    ),
    "data": _Aspect(_read_data, _write_data, lambda a, b: (a.kind, a.place) == (b.kind, b.place)),
    "autograd": _Aspect(_read_autograd, _write_autograd),
    "hooks": _Aspect(torch_private.hook_tables, torch_private.set_hook_tables, _same_hooks),
    "type": _Aspect(lambda o: [type(o)], lambda o, new: object.__setattr__(o, "__class__", *new)),
    "numbers": _Aspect(lambda owner: owner[:], _write_numbers, operator.eq),
    "objects": _Aspect(lambda owner: list(owner.flat), _write_objects),
    "stream": _Aspect(_read_stream, _write_stream, operator.eq),
}
