"""Distributes one overall sparsity over the layers: uniform, ERK or global magnitude."""

from __future__ import annotations

import itertools

import torch

from nano_accel.sparse import patterns
from nano_accel.sparse.masked import Masked


def targets(kind: str, layers: list[Masked], sparsity: float) -> list[float]:
    if kind == "uniform" or not layers:
        return [sparsity] * len(layers)
    return (_erk if kind == "erk" else _global)(layers, sparsity)


def _erk(layers: list[Masked], sparsity: float) -> list[float]:
    """A layer keeps weights in proportion to the sum of its dimensions (Evci et al. 2020)."""
    sizes = [layer.parameter.numel() for layer in layers]
    dimension_sums = [sum(layer.parameter.shape) or 1 for layer in layers]
    budget, weight = float(patterns.kept(sum(sizes), sparsity)), sum(dimension_sums)
    kept = [0.0] * len(layers)
    # A layer can't keep more than it has, so the densest go first and pass the rest on.
    for i in sorted(range(len(layers)), key=lambda i: sizes[i] / dimension_sums[i]):
        kept[i] = min(sizes[i], budget * dimension_sums[i] / weight)
        budget, weight = budget - kept[i], weight - dimension_sums[i]
    ends = itertools.pairwise(map(round, itertools.accumulate(kept, initial=0)))
    return [
        max(1 - (end - start) / size, 0) for (start, end), size in zip(ends, sizes, strict=True)
    ]


def _global(layers: list[Masked], sparsity: float) -> list[float]:
    scores = [layer.magnitudes().flatten().float().cpu() for layer in layers]
    table = torch.cat(scores)[None]
    chosen = patterns.largest(table, torch.tensor([patterns.kept(table.numel(), sparsity)]))
    parts = chosen[0].split([len(each) for each in scores])
    return [1 - int(part.count_nonzero()) / len(part) for part in parts]
