"""Saves and restores random generators: torch's, Python's and NumPy's, global or held by objects.

A state is made of plain values, so equal states pickle to equal bytes, and quickly.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import object_graph

# By name: "torch", "python", "numpy", or the path from an owner.
Generators = Mapping[str, Any]
States = dict[str, Any]

# A longer container is data, not a place where a generator is kept.
_LONGEST_CONTAINER = 100


def find(*owners: Any) -> Generators:
    """The global generators, and those that `owners` hold at any depth."""
    found: dict[str, Any] = {"torch": torch.default_generator, "python": random}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random
    process_wide = set(found)
    roots = [(str(place), owner) for place, owner in enumerate(owners)]
    for path, node in object_graph.walk(roots, _may_hold_one):
        if is_generator(node):
            found[path] = node
        elif _is_numpy_generator(node):
            found[path] = node.bit_generator
        elif isinstance(node, RandomState):
            inner = node._generators.items()
            found |= {f"{path}/{name}": each for name, each in inner if name not in process_wide}
    return found


def get(generators: Generators | None = None) -> States:
    """The states of `generators`, or of the global ones."""
    return {name: get_state(each) for name, each in (generators or find()).items()}


def put(states: States, generators: Generators | None = None) -> None:
    """Restores those of `generators`, or of the global ones, that `states` names."""
    for name, each in (generators or find()).items():
        if name in states:
            set_state(each, states[name])


@contextlib.contextmanager
def kept(*owners: Any) -> Iterator[None]:
    """RNG calls inside leave the generators of `find(*owners)` where they were."""
    generators = find(*owners)
    before = get(generators)
    try:
        yield
    finally:
        put(before, generators)


def seed(value: int) -> None:
    torch.default_generator.manual_seed(value)
    random.seed(value)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(value % 2**32)


def is_generator(node: Any) -> bool:
    """Whether `node` holds a state itself. NumPy's `Generator` leaves that to its bit generator."""
    numpy = sys.modules.get("numpy.random")
    of_numpy = (numpy.BitGenerator, numpy.RandomState) if numpy else ()
    is_one = isinstance(node, (torch.Generator, random.Random, *of_numpy))
    return is_one and not isinstance(node, random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state


def same(first: Any, second: Any) -> bool:
    """Whether two states, or two dicts of states, are equal."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, tuple) and not all(type(item) is int for item in first):
        return all(map(same, first, second))
    return bool((first == second).all() if hasattr(first, "shape") else first == second)


class RandomState:
    """The generators of torch, `random` and NumPy, and those that `owners` hold at any depth.

    >>> state = RandomState(loader)
    >>> before = state.state_dict()
    >>> state.load_state_dict(before)
    """

    def __init__(self, *owners: Any) -> None:
        self._generators = find(*owners)

    def state_dict(self) -> dict[str, Any]:
        return {name: _stored(state) for name, state in get(self._generators).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        put({name: _restored(each) for name, each in state.items()}, self._generators)


def _stored(state: Any) -> Any:
    """A checkpoint holds torch's bytes and Python's words as tensors."""
    if isinstance(state, bytes):
        return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()
    if isinstance(state, tuple):
        version, words, spare = state
        return version, torch.frombuffer(array.array("q", words), dtype=torch.int64).clone(), spare
    return state


def _restored(state: Any) -> Any:
    if isinstance(state, Tensor):
        return bytes(state.tolist())
    if isinstance(state, (tuple, list)):
        version, words, spare = state
        return version, tuple(words.tolist()), spare
    return state


def _is_numpy_generator(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("numpy.random"), "Generator", ()))


def _may_hold_one(node: Any) -> bool:
    if isinstance(node, (list, tuple, dict, set)):
        return len(node) <= _LONGEST_CONTAINER
    # A loader's live iterator is there in one epoch and not in the next.
    return not (
        isinstance(node, type) or hasattr(type(node), "__next__") or _is_numpy_generator(node)
    )
