"""The state of every random generator that a training loop draws from."""

from __future__ import annotations

import array
import random
import sys
from typing import Any

import torch

from nano_accel import reach

# A longer container is data, not a place where a generator is kept.
_LONGEST_CONTAINER = 100


class RandomState:
    """The generators of torch, `random` and NumPy, and those that `owners` hold at any depth.

    >>> state = RandomState(loader)
    >>> before = state.state_dict()
    >>> state.load_state_dict(before)
    """

    def __init__(self, *owners: Any) -> None:
        self._generators: dict[str, Any] = {"torch": torch.default_generator, "python": random}
        kinds: tuple[type, ...] = (torch.Generator, random.Random)
        if numpy := sys.modules.get("numpy"):
            self._generators["numpy"] = numpy.random
            kinds += (numpy.random.Generator, numpy.random.RandomState)
        process_wide = set(self._generators)
        roots = [(str(place), owner) for place, owner in enumerate(owners)]
        for path, node in reach.walk(roots, _may_hold_one):
            if isinstance(node, kinds) and not isinstance(node, random.SystemRandom):
                self._generators[path] = node
            elif isinstance(node, RandomState):
                inner = node._generators.items()
                self._generators |= {f"{path}/{n}": g for n, g in inner if n not in process_wide}

    def state_dict(self) -> dict[str, Any]:
        return {name: _state(generator) for name, generator in self._generators.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, generator in self._generators.items():
            if name in state:
                _restore(generator, state[name])


def _may_hold_one(node: Any) -> bool:
    if isinstance(node, (list, tuple, dict, set)):
        return len(node) <= _LONGEST_CONTAINER
    # A loader's live iterator is there in one epoch and not in the next.
    return not isinstance(node, type) and not hasattr(type(node), "__next__")


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return version, torch.frombuffer(array.array("q", words), dtype=torch.int64).clone(), spare
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        version, words, spare = state
        generator.setstate((version, tuple(words.tolist()), spare))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
