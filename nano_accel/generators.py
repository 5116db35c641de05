"""The process-wide random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class States(NamedTuple):
    of_torch: bytes
    of_python: Any
    of_numpy: Any


def get() -> States:
    numpy = sys.modules.get("numpy")
    state = torch.get_rng_state()
    return States(
        bytes(state.tolist()) if numpy is None else state.numpy().tobytes(),
        random.getstate(),
        numpy and numpy.random.get_state(),
    )


def put(states: States) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(states.of_torch), dtype=torch.uint8))
    random.setstate(states.of_python)
    if states.of_numpy is not None:
        sys.modules["numpy"].random.set_state(states.of_numpy)


def seed(value: int) -> None:
    torch.default_generator.manual_seed(value)
    random.seed(value)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(value % 2**32)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Whatever is drawn inside leaves the generators where they were."""
    before = get()
    try:
        yield
    finally:
        put(before)
