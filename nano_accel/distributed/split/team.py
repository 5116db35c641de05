"""What computes a stage: workers of the caller's own, Ray actors, or a launcher's ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from nano_accel.distributed.split import partition
from nano_accel.distributed.split.share import Kept, Share
from nano_accel.distributed.split.stage import Stage
from nano_accel.graph.nodes import Meta
from nano_accel.ir.strides import dense_strides


class Abandoned(Exception):
    """The stage was not computed, and has left nothing. `cause` is a share's own error, if any."""

    def __init__(self, cause: str | None = None) -> None:
        self.cause = cause


class Begun(Protocol):
    """A forward pass. The workers hold their graphs for as long as it lives."""

    kept: Kept | None
    # The inputs as the workers have them: the same memory, or else a copy.
    given: list[Tensor]


class Team(Protocol):
    size: int
    # Roughly, to the other workers.
    bytes_a_second: float
    # Whether the workers read the weights where they are.
    shares_weights: bool

    @property
    def share(self) -> Share:
        """This process's own."""

    def obstacle(self) -> str | None:
        """Why it can't compute anything now."""

    def forward(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Begun]:
        """The whole outputs, and no autograd graph. It leaves the inputs as they are."""

    def backward(self, begun: Any, grads: Mapping[int, Tensor], retains: bool) -> dict[int, Tensor]:
        """From the whole gradients of outputs to those of inputs, by their places."""


def layout_for(meta: Meta) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """Of a tensor that the workers fill in."""
    is_expanded = partition.is_expanded(meta)
    strides = dense_strides(meta.shape, range(len(meta.shape))) if is_expanded else meta.strides
    return meta.shape, strides, meta.dtype


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def table_gradient(stage: Stage, place: int, parts: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """From the ids and the rows that each worker gives."""
    meta = stage.inputs[place].meta
    ids, rows = torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts])
    if stage.tables[place]:
        return torch.sparse_coo_tensor(ids, rows, meta.shape, check_invariants=False)
    return rows.new_zeros(meta.shape).index_add_(0, ids[0], rows)


# On one core, roughly.
_MACS_A_SECOND, _SECONDS_A_STEP, _SECONDS_A_ROUND = 40e9, 40e-6, 500e-6
# A worker's arithmetic must take this many times what sharing costs. From 10 to 20 times, a shared
# step was up to 1.6 times as long as one on threads: the estimate leaves out the cold caches.
_LEAST_RATIO = 25


def worth(plan: partition.Plan, team: Team) -> float:
    """From 1 on, sharing gains. It is estimated, so that it comes out alike in every run."""
    work = cost = 0.0
    for stage in plan.stages:
        passes, ports = 1 + stage.mode.learns, (*stage.inputs, *stage.outputs)
        work += sum(step.operation.macs for step in stage.steps) * (2 * passes - 1)
        rounds = passes * (1 + sum(step.operation.kind == "batch_norm" for step in stage.steps) / 4)
        moved = sum(
            port.meta.numel
            * port.meta.dtype.itemsize
            * (
                (passes - 1) * port.meta.requires_grad
                + bool(port.layout or not team.shares_weights)
            )
            for place, port in enumerate(ports)
            if place not in stage.tables or not team.shares_weights
        )
        cost += len(stage.steps) * _SECONDS_A_STEP + rounds * _SECONDS_A_ROUND
        cost += moved / team.bytes_a_second
    return work / _MACS_A_SECOND / team.size / (_LEAST_RATIO * cost) if cost else 0.0


def can_be_worth(parameters: int, values: int) -> bool:
    """For a model of so many parameters, and inputs of so many values."""
    return math.prod((3, parameters, values)) / _MACS_A_SECOND > _LEAST_RATIO * _SECONDS_A_ROUND
