"""Gradient buckets, as in DDP: overlaps the all-reduce between hosts with backward."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from nano_accel.system import torch_private

# The last bucket can't overlap anything, so a small model needs small ones.
BUCKET_BYTES = 1 << 20


class Buckets:
    """One backward. `indices` numbers the leaves that may be bucketed, alike on all workers."""

    def __init__(self, group: Any, indices: dict[int, int]) -> None:
        self._group, self._indices = group, indices
        self._filling: list[Tensor] = []
        self._sent: list[tuple[Tensor, Tensor, int]] = []
        self._waits: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def hooked(self, nodes: list[Any]) -> Iterator[None]:
        """Fills the buckets from autograd hooks. All workers must have the same graph."""
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                if id(getattr(node, "variable", None)) in self._indices:
                    leaf = node.variable
                    hooks.enter_context(node.register_hook(lambda *_, leaf=leaf: self._add(leaf)))
            yield

    def finish(self) -> set[int]:
        """The ids of the leaves that are now averaged. None are if a gradient has changed since."""
        changed = any(
            leaf.grad is not grad or torch_private.version(grad) != version
            for leaf, grad, version in self._sent
        )
        if not self._sent or any(self._group.barrier("the end of backward", changed)):
            return set()
        for wait in self._waits:
            wait()
        return {id(leaf) for leaf, _, _ in self._sent}

    def _add(self, leaf: Tensor) -> None:
        if leaf.grad is None or leaf.grad.is_sparse:
            return
        self._filling.append(leaf)
        if sum(each.nbytes for each in self._filling) < BUCKET_BYTES:
            return
        leaves, self._filling = self._filling, []
        grads: list[Any] = [each.grad for each in leaves]
        self._sent += zip(leaves, grads, map(torch_private.version, grads), strict=True)
        which = zlib.crc32(repr([self._indices[id(each)] for each in leaves]).encode())
        purpose, scale = f"averaging gradients (bucket {which:x})", 1 / self._group.size
        self._waits.append(self._group.start_all_reduce(grads, purpose, scale))
