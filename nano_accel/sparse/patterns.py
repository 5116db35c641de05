"""What is pruned as one: a weight, N of M weights, or a neuron.

A pattern lays a parameter's units out as a table, and the choice is made within each row.
"""

from __future__ import annotations

import dataclasses
import re

import torch
from torch import Tensor

from nano_accel.config.validator import Setting, spelled


@dataclasses.dataclass(frozen=True)
class Unstructured:
    """Single weights, spread evenly over a grid of blocks."""

    out_groups: int = 1
    in_groups: int = 1

    def fits(self, shape: torch.Size) -> bool:
        outputs, inputs = (*shape, 1, 1)[:2]
        return not (outputs % self.out_groups or inputs % self.in_groups)

    def table(self, scores: Tensor) -> Tensor:
        rows = (*scores.shape, 1)[0] // self.out_groups
        blocks = scores.reshape(self.out_groups, rows, self.in_groups, -1)
        return blocks.transpose(1, 2).reshape(self.out_groups * self.in_groups, -1)

    def mask(self, table: Tensor, shape: torch.Size) -> Tensor:
        rows = (*shape, 1)[0] // self.out_groups
        blocks = table.reshape(self.out_groups, self.in_groups, rows, -1)
        return blocks.transpose(1, 2).reshape(shape)

    def counts(self, table: Tensor, sparsity: float) -> Tensor:
        each, extra = divmod(kept(table.numel(), sparsity), len(table))
        return each + (torch.arange(len(table), device=table.device) < extra)


@dataclasses.dataclass(frozen=True)
class NOfM:
    """Keeps `n` of each `m` neighbours in a row."""

    n: int
    m: int

    def fits(self, shape: torch.Size) -> bool:
        return (shape[1:] or shape).numel() % self.m == 0

    def table(self, scores: Tensor) -> Tensor:
        return scores.reshape(-1, self.m)

    def mask(self, table: Tensor, shape: torch.Size) -> Tensor:
        return table.reshape(shape)

    def counts(self, table: Tensor, sparsity: float) -> Tensor:
        return torch.full((len(table),), max(kept(self.m, sparsity), self.n), device=table.device)


@dataclasses.dataclass(frozen=True)
class Neuron:
    """Whole outputs, which lie along `dim`. One always stays, or no signal would pass."""

    dim: int = 0

    def fits(self, shape: torch.Size) -> bool:
        return len(shape) > 1

    def table(self, scores: Tensor) -> Tensor:
        rows = scores.movedim(self.dim, 0).flatten(1)
        return (rows.any(1) if rows.dtype is torch.bool else rows.square().mean(1).sqrt())[None]

    def mask(self, table: Tensor, shape: torch.Size) -> Tensor:
        return table.reshape([-1 if d == self.dim else 1 for d in range(len(shape))]).expand(shape)

    def counts(self, table: Tensor, sparsity: float) -> Tensor:
        return torch.tensor([max(kept(table.numel(), sparsity), 1)], device=table.device)


Pattern = Unstructured | NOfM | Neuron


def parse(setting: Setting) -> Pattern:
    if ratio := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", str(setting.value)):
        if not 0 < int(ratio[1]) <= int(ratio[2]):
            raise setting.refused('"N:M" with N from 1 to M, such as "2:4"')
        return NOfM(int(ratio[1]), int(ratio[2]))
    if spelled(setting.value) == "n:m":
        raise setting.refused('numbers in place of N and M, such as "2:4"')
    name = setting.choice("pattern", ["unstructured", "neuron", "N:M"])
    return Neuron() if name == "neuron" else Unstructured()


def kept(size: int, sparsity: float) -> int:
    return size - round(sparsity * size)


def largest(scores: Tensor, counts: Tensor) -> Tensor:
    """Marks exactly `counts[row]` entries of each row. Of equal scores, the first wins."""
    # In float32, so that float64 runs which differ by rounding make the same choice.
    scores = scores.float().nan_to_num(0.0, torch.inf, -torch.inf)
    if len(scores) > 1:
        order = scores.argsort(dim=1, descending=True, stable=True)
        firsts = torch.arange(scores.size(1), device=scores.device) < counts[:, None]
        return torch.empty_like(firsts).scatter_(1, order, firsts)
    count = int(counts)
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    threshold = scores.kthvalue(scores.numel() - count + 1).values
    chosen = scores > threshold
    ties = (scores[0] == threshold).nonzero()[: count - int(chosen.count_nonzero()), 0]
    return chosen.index_fill_(1, ties, True)
