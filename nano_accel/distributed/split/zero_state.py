"""ZeRO-1's optimizer state, pooled in shared memory until the loop uses it.

Whichever worker steps a shard, the state is whole there. So one worker can take its own copy
back without the others, as a save under `if is_main():` needs.
"""

from __future__ import annotations

import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.shared_region import Region
from nano_accel.system import pytree

_ALIGNMENT = 4096
_pools: dict[int, StatePool] = {}


class _Pooled(Tensor):
    """The class of a tensor while it is in a pool. Any use, by any reference, takes it back."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in pytree.operands(args, kwargs or {}):
            if pool := _pools.get(id(tensor)):
                pool.unpool()
        return function(*args, **(kwargs or {}))


class StatePool:
    """The shared memory that holds one optimizer's large state tensors."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._region: Region | None = None
        # Each tensor, its own memory, and its flat view in the pool.
        self._held: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        # Held during a step, since another thread may be saving the state.
        self.lock = threading.RLock()

    def view_of(self, tensor: Any) -> Tensor | None:
        held = self._held.get(id(tensor))
        return held and held[2]

    def put(self, tensors: list[Tensor]) -> bool:
        """A collective. False if there is no shared memory to be had."""
        group = self._group
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *starts, size = itertools.accumulate(sizes, initial=0)
        if self._region is None or len(self._region.shared) < size:
            self._region = Region.create(group, size)
        if self._region is None:
            return False
        pooled_views = [
            torch.frombuffer(self._region.shared, dtype=t.dtype, count=t.numel(), offset=start)
            for t, start in zip(tensors, starts, strict=True)
        ]
        group.barrier("pooling the optimizer's state")  # the others may still be taking theirs back
        for tensor, pooled_view in zip(tensors, pooled_views, strict=True):
            own = tensor.view(-1).tensor_split(group.size)[group.rank]
            pooled_view.tensor_split(group.size)[group.rank].copy_(own)
        group.barrier("pooling the optimizer's state")
        for tensor, pooled_view in zip(tensors, pooled_views, strict=True):
            self._held[id(tensor)], _pools[id(tensor)] = (tensor, tensor.data, pooled_view), self
            # Native code that ignores the class still reads the true values.
            tensor.data = pooled_view.view(tensor.shape)
            tensor.__class__ = _Pooled
        return True

    def unpool(self) -> None:
        """Makes each tensor an ordinary one again, in its own memory."""
        with self.lock:
            for key, (tensor, own, pooled_view) in list(self._held.items()):
                own.view(-1).copy_(pooled_view)
                tensor.__class__ = Tensor
                tensor.data = own
                del self._held[key], _pools[key]
