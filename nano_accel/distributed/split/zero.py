"""ZeRO-1: each worker updates its shard of the large parameters, then all-gathers the weights."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.shm_transport import SLOT_BYTES
from nano_accel.distributed.split import fingerprint
from nano_accel.distributed.split.zero_state import StatePool
from nano_accel.ops import adam
from nano_accel.system import torch_private

# Shards start at whole vectors, so the kernels round as they do on the whole tensor.
_VECTOR = 64
_SAMPLED_VALUES = 61
# Pooling the state and taking it back costs about what this many sharded steps gain.
_BREAK_EVEN_STEPS, _MAX_PAUSE = 4, 1024
_PURPOSE = "the optimizer's step"

Kernels = Callable[[Optimizer], contextlib.AbstractContextManager[None]]
# Whether our own Adam steps a parameter group.
IsOurs = Callable[[Optimizer, dict[str, Any]], bool]


class LargeParameter(NamedTuple):
    parameter: Tensor
    settings: dict[str, Any]


class ShardedOptimizer:
    """The sharded steps of one optimizer. The workers vote before each."""

    def __init__(
        self,
        group: SharedMemoryGroup,
        kernels: Kernels,
        is_ours: IsOurs,
        views: dict[int, int],
        scattered: set[str],
    ) -> None:
        self._group, self._views_at_first, self._scattered = group, views, scattered
        self._kernels, self._is_ours = kernels, is_ours
        self.pool = StatePool(group)
        self._pooled: set[int] = set()
        self._pause = self._wait = _BREAK_EVEN_STEPS
        self._streak = 0

    def step(
        self, optimizer: Optimizer, large: list[LargeParameter], allowed: bool
    ) -> list[Tensor]:
        """Gives the parameters that it has stepped. The plain step is to do the others."""
        if self._wait:
            self._wait -= 1
            return []
        ready = [each for each in large if _is_flat(each.parameter.grad, each.parameter)]
        with self.pool.lock:
            if not self._pooled:
                self._put(optimizer, large, allowed)
            ready = [each for each in ready if id(each.parameter) in self._pooled]
            intact = allowed and all(self._is_pooled(optimizer, each.parameter) for each in ready)
            # The all-gather would hide it if one worker had changed something alone.
            ours = self._for_our_adam(optimizer, ready) if intact else None
            votes = set(self._group.barrier(_PURPOSE, intact and (_checksums(ready), ours is None)))
            if votes == {False} or len(votes) > 1 or not self._pooled:
                self._fall_back()
                return []
            self._streak += 1
            if ready:
                with self._group.shielded():
                    self._scattered.add(_PURPOSE)
                    for settings, rows in ours or ():
                        self._step_our_adam(settings, rows)
                    if ours is None:
                        self._step(optimizer, ready)
                    torch.autograd.graph.increment_version([each.parameter for each in ready])
                    self._scattered.discard(_PURPOSE)
        return [each.parameter for each in ready]

    def _fall_back(self) -> None:
        self.pool.unpool()
        self._pooled.clear()
        has_paid = self._streak > _BREAK_EVEN_STEPS
        self._pause = 1 if has_paid else min(2 * self._pause, _MAX_PAUSE)
        self._wait, self._streak = self._pause, 0

    def _put(self, optimizer: Optimizer, large: list[LargeParameter], allowed: bool) -> None:
        found = {id(p): state for p, _ in large if (state := _large_state(optimizer, p))}
        tensors = [tensor for state in found.values() for tensor in state]
        # A view of the state would go stale. Worker 0 has had some from the start, to write back.
        views = [torch_private.other_views(tensor) for tensor in tensors]
        before = [self._views_at_first.get(id(tensor), 0) for tensor in tensors]
        fine = allowed and len({tensor.data_ptr() for tensor in tensors}) == len(tensors) > 0
        fine = fine and all(now <= then for now, then in zip(views, before, strict=True))
        summary = fine and fingerprint.of_tensors(tensors), not any(views)
        checksums, unseen = zip(*self._group.barrier(_PURPOSE, summary), strict=True)
        if len(set(checksums)) == 1 and fine and any(unseen) and self.pool.put(tensors):
            self._pooled = set(found)

    def _is_pooled(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        values = optimizer.state.get(parameter, {}).values()
        pooled_views = [self.pool.view_of(value) for value in values]
        return any(place is not None for place in pooled_views) and all(
            _is_scalar(value) if place is None else _is_flat(parameter.grad, parameter, place)
            for value, place in zip(values, pooled_views, strict=True)
        )

    def _for_our_adam(self, optimizer: Optimizer, ready: list[LargeParameter]) -> list[Any] | None:
        """Each group's settings and tensors. None unless that kernel takes them all."""
        groups: dict[int, tuple[dict[str, Any], list[Any]]] = {}
        for parameter, settings in ready:
            if id(settings) not in groups and not self._is_ours(optimizer, settings):
                return None
            state = optimizer.state[parameter]
            moments = (self.pool.view_of(state.get(name)) for name in ("exp_avg", "exp_avg_sq"))
            row = parameter, parameter.grad, *moments, state.get("step")
            if not _is_scalar(row[-1]) or any(t is None or t.dtype != torch.float32 for t in row):
                return None
            groups.setdefault(id(settings), (settings, []))[1].append(row)
        return list(groups.values())

    def _step_our_adam(self, settings: dict[str, Any], rows: list[adam.Row]) -> None:
        """Only the weights that have changed are sent."""
        group, done = self._group, False
        shard = adam.Shard(settings, rows, group.rank, group.size)
        while not done:
            slots = group.transport.slots(torch.uint8)
            done = all(group.barrier(_PURPOSE, shard.step(slots[group.rank])))
            for slot in (*slots[group.rank + 1 :], *slots[: group.rank]):
                shard.receive(slot)

    def _step(self, optimizer: Optimizer, ready: list[LargeParameter]) -> None:
        """A round at a time, so that the new weights are still in cache when they are sent."""
        weights = [parameter.data.view(-1) for parameter, _ in ready]
        grads = [parameter.grad.detach().view(-1) for parameter, _ in ready]  # type: ignore[union-attr]
        states = [optimizer.state[parameter] for parameter, _ in ready]
        lengths, slot = tuple(map(Tensor.numel, weights)), SLOT_BYTES // weights[0].element_size()
        clone = object.__new__(type(optimizer))
        vars(clone).update(vars(optimizer))
        scalars: dict[int, dict[str, Any]] = {}
        for shards in _shards_by_round(lengths, slot, self._group.size):
            own = list(shards[self._group.rank])
            # An empty piece advances the step count of a parameter that others update.
            absent = {i for shard in shards for i, _ in shard} - {i for i, _ in own}
            own += [(index, slice(0, 0)) for index in absent if index not in scalars]
            clone.state = collections.defaultdict(dict)
            groups: dict[int, dict[str, Any]] = {}
            for index, cut in own:
                piece, settings = weights[index][cut], ready[index].settings
                piece.grad = grads[index][cut]
                clone.state[piece], scalars[index] = self._cut(states[index], cut)
                groups.setdefault(id(settings), settings | {"params": []})["params"].append(piece)
            clone.param_groups = list(groups.values())
            with self._kernels(clone):
                type(clone).step.__wrapped__(clone)  # type: ignore[attr-defined]
            pieces = [[weights[index][cut] for index, cut in shard] for shard in shards]
            self._group.all_gather_pieces(pieces, _PURPOSE)
        for index, new in scalars.items():
            for name, value in new.items():
                states[index][name].copy_(value)

    def _cut(self, state: dict[str, Any], cut: slice) -> tuple[dict[str, Any], dict[str, Any]]:
        """A piece's state, and the scalars in it. Each piece advances its own copy of those."""
        pooled_views = {name: self.pool.view_of(value) for name, value in state.items()}
        scalars = {
            name: state[name].clone() for name, place in pooled_views.items() if place is None
        }
        return {
            name: scalars[name] if p is None else p[cut] for name, p in pooled_views.items()
        }, scalars


def views_of_state(optimizers: list[Optimizer]) -> dict[int, int]:
    values = (v for o in optimizers for state in o.state.values() for v in state.values())
    return {id(v): torch_private.other_views(v) for v in values if _is_flat(v, v)}


def _large_state(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    """The state with a value for each weight. Nothing, unless all the rest is scalars."""
    tensors = [v for v in optimizer.state.get(parameter, {}).values() if not _is_scalar(v)]
    plain = all(
        _is_flat(t, parameter) and not (t.requires_grad or t.is_inference()) for t in tensors
    )
    return tensors if plain else []


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 0


def _is_flat(tensor: Any, parameter: Tensor, place: Tensor | None = None) -> bool:
    """Whether its memory lines up with the parameter's, and with a place in the pool."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if place is not None and (place.dtype, place.numel()) != (tensor.dtype, tensor.numel()):
        return False
    alike = tensor.dtype == parameter.dtype and tensor.shape == parameter.shape
    return alike and tensor.is_contiguous() and parameter.is_contiguous()


def _checksums(ready: list[LargeParameter]) -> tuple[int, int]:
    groups = {id(settings): settings | {"params": None} for _, settings in ready}
    tensors: list[Any] = [t for parameter, _ in ready for t in (parameter, parameter.grad)]
    samples = [t.detach().view(-1)[:: t.numel() // _SAMPLED_VALUES | 1] for t in tensors]
    values = fingerprint.of_tensors([torch.cat(samples)] if samples else [])
    return values, fingerprint.of_tree(list(groups.values()))


@functools.lru_cache(maxsize=16)
def _shards_by_round(lengths: tuple[int, ...], slot: int, workers: int) -> list[Any]:
    """For each round and worker, its shard: which slices of which tensors it steps."""
    total = sum(-(-length // _VECTOR) for length in lengths)
    count = -(-total // (slot // _VECTOR * workers)) * workers
    each = -(-total // count)
    shards: list[list[tuple[int, slice]]] = [[] for _ in range(count)]
    place = 0
    for index, length in enumerate(lengths):
        start = 0
        while start < length:
            vectors = min(each - place % each, -(-(length - start) // _VECTOR))
            shards[place // each].append((index, slice(start, start + vectors * _VECTOR)))
            start, place = start + vectors * _VECTOR, place + vectors
    rounds = (shards[start : start + workers] for start in range(0, count, workers))
    return [each for each in rounds if each[0]]
