"""Broadcasts rank 0's state, as DDP does at the start: each rank built its own, maybe unseeded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint
from nano_accel.engine.job import Job
from nano_accel.errors import DivergenceError
from nano_accel.system import random_state, torch_private

_PURPOSE = "starting from rank 0's state"


def adopt(job: Job, group: Group) -> None:
    """Sends only what differs, so a later call costs one reading of the weights."""
    tensors, parameters = _tensors(job), _materialised(job.parameters())
    sources = _generators(job)
    shapes = [(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]
    summary = (
        (shapes, len(parameters), len(job.optimizers), len(sources)),
        [fingerprint.of_tensors([tensor]) for tensor in tensors],
        [p.grad is not None and fingerprint.of_tensors([p.grad]) for p in parameters],
        [fingerprint.of_tree(optimizer.state_dict()) for optimizer in job.optimizers],
    )
    forms, weights, grads, states = zip(*group.all_gather_object(summary, _PURPOSE), strict=True)
    if odd := [rank for rank, form in enumerate(forms) if form != forms[0]]:
        raise DivergenceError(
            f"Rank {odd[0]} was given other models, optimizers or loaders than rank 0: their "
            "number, shapes or dtypes differ.\nBuild the same ones on every rank."
        )
    with torch.inference_mode(False):
        group.broadcast(_differing(tensors, weights), _PURPOSE)
        for parameter in _differing(parameters, grads):
            parameter.grad = group.broadcast_object(parameter.grad, _PURPOSE)
        for optimizer in _differing(job.optimizers, states):
            state = group.broadcast_object(optimizer.state_dict(), _PURPOSE)
            if group.rank != 0:
                optimizer.load_state_dict(state)
    _equalise_versions(group, parameters)
    theirs = group.broadcast_object(random_state.get({**random_state.find(), **sources}), _PURPOSE)
    # Found again, since unpickling rank 0's states may have imported NumPy.
    random_state.put(theirs, {**random_state.find(), **sources})


def _differing(objects: list[Any], fingerprints: tuple[list[Any], ...]) -> list[Any]:
    return [each for each, *own in zip(objects, *fingerprints, strict=True) if len(set(own)) > 1]


def _materialised(tensors: list[Any]) -> list[Tensor]:
    return [t for t in tensors if not nn.parameter.is_lazy(t) and t.layout is torch.strided]


def _attributes(job: Job) -> list[Any]:
    return [v for root in job.modules for module in root.modules() for v in vars(module).values()]


def _tensors(job: Job) -> list[Tensor]:
    """Also those that a module holds without registering them, such as a random projection."""
    found = [*job.parameters(), *(buffer for root in job.modules for buffer in root.buffers())]
    found += [t for t in _attributes(job) if isinstance(t, Tensor) and t.grad_fn is None]
    return _materialised(list({id(tensor): tensor for tensor in found}.values()))


def _generators(job: Job) -> random_state.Generators:
    owners = [owner for loader in job.loaders for owner in (loader, loader.sampler)]
    found = [*(getattr(owner, "generator", None) for owner in owners), *_attributes(job)]
    return {
        str(n): each for n, each in enumerate(g for g in found if isinstance(g, torch.Generator))
    }


def _equalise_versions(group: Group, parameters: list[Tensor]) -> None:
    """Unequal version counters make the ranks compare their weights at every model call."""
    own = [torch_private.version(parameter) for parameter in parameters]
    every = group.all_gather_object(own, _PURPOSE)
    for parameter, count, *counts in zip(parameters, own, *every, strict=True):
        torch.autograd.graph.increment_version([parameter] * (max(counts) - count))
