"""The wrapper chain, and the one declared order of all wrappers."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any, Generic, TypeVar

W = TypeVar("W", bound=Callable[..., Any])


class Order(enum.IntEnum):
    """Outermost first, in every chain: model calls, torch functions, backward, steps, loaders.

    So `model(x)` goes down this list, and then each torch function in it goes down it again.
    """

    TIMING = enum.auto()
    STEP_TRACKER = enum.auto()
    COMPILED_BACKWARD = enum.auto()
    # To the call's dtype, before the batch is sharded.
    CAST = enum.auto()
    # After a float16 overflow, so that the others see a step without gradients.
    SKIPPED_STEP = enum.auto()
    # RigL must see gradients that are averaged and unscaled.
    SPARSITY = enum.auto()
    LOSS_SCALE = enum.auto()
    # Data parallelism must learn first of a table that is unsharded.
    EMBEDDINGS = enum.auto()
    DATA_PARALLEL = enum.auto()
    # Stands in for BACK_OFF where the plain call is the one without our autocast.
    BACK_OFF_TO_FLOAT32 = enum.auto()
    AUTOCAST = enum.auto()
    # Stands in for SPLIT where a trial decides whether a model's calls are shared.
    SPLIT_IF_FASTER = enum.auto()
    # A share of its recording goes down the rest of the list, with hooks of its own.
    SPLIT = enum.auto()
    COMPILE = enum.auto()
    BACK_OFF = enum.auto()
    GRAPH = enum.auto()
    # What the graph defers writes to no weight.
    LAZY_OUTPUTS = enum.auto()
    CHANNELS_LAST = enum.auto()
    SYNC_BATCH_NORM = enum.auto()
    KERNELS = enum.auto()
    IPEX = enum.auto()
    # It adds the wrapper for functions at AUTOCAST, once the others have seen who else has one.
    FLOAT32_FALLBACK = enum.auto()
    LEARNING_RATE = enum.auto()
    ZERO = enum.auto()
    FUSED_STEP = enum.auto()
    BATCHED_LOADER = enum.auto()
    # These three cover the layers that activation checkpointing runs again during backward.
    RECOMPUTED_CAST = enum.auto()
    RECOMPUTED_AUTOCAST = enum.auto()
    RECOMPUTED_CALLS = enum.auto()


class Chain(Generic[W]):
    """Wrappers by their `Order`, whenever they were added."""

    def __init__(self) -> None:
        self._wrappers: dict[Order, W] = {}
        self._last: tuple[Any, Any] = None, None  # what `around` was given, and gave

    def add(self, order: Order, wrapper: W) -> None:
        assert order not in self._wrappers, f"{order.name} is taken"
        self._wrappers[order], self._last = wrapper, (None, None)

    @contextlib.contextmanager
    def adding(self, order: Order, wrapper: W) -> Iterator[None]:
        """For the length of a block."""
        self._wrappers[order], self._last = wrapper, (None, None)
        try:
            yield
        finally:
            self._last = None, None
            self._wrappers.pop(order, None)

    def around(self, innermost: Callable[..., Any]) -> Callable[..., Any]:
        """Each wrapper gets the next in line first: `wrapper(proceed, *arguments)`."""
        if self._last[0] != innermost:
            run = innermost
            for wrapper in reversed([*self]):
                run = functools.partial(wrapper, run)
            self._last = innermost, run
        return self._last[1]

    def only(self, order: Order) -> Chain[W]:
        """A chain of that one wrapper, or of none."""
        chain: Chain[W] = Chain()
        if order in self._wrappers:
            chain.add(order, self._wrappers[order])
        return chain

    def has_only(self, orders: Set[Order]) -> bool:
        return self._wrappers.keys() <= orders

    def __iter__(self) -> Iterator[W]:
        return (self._wrappers[order] for order in sorted(self._wrappers))

    def __contains__(self, order: Order) -> bool:
        return order in self._wrappers

    def __len__(self) -> int:
        return len(self._wrappers)
