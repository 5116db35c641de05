"""Finds out whether a graph makes a NaN or an infinity in rows that nothing reads.

In plain, such a value reaches the weights' gradients, so those rows must not be skipped. This is a
run of its own, so that a model's first call has the same bits as any later one would.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.demand import Demand, is_finite
from nano_accel.graph.nodes import Node
from nano_accel.graph.run import Plan, Run
from nano_accel.ops.fallback import recomputed


def holds_in_every_row(plan: Plan, inputs: Mapping[int, Tensor], demand: Demand) -> bool:
    """For the values that are partly read, and for what a gradient of zero becomes in them."""
    with torch.no_grad():
        run = _Check(plan, {number: x.detach() for number, x in inputs.items()}, _Silent(), None)
        run.demand = demand
        run.finish()
    return run.is_finite


class _Silent:
    """It leaves each choice to PyTorch, so that nothing is tuned or counted for this one run."""

    def __init__(self) -> None:
        self.fastest: Callable[..., Any] = self.on_fallback
        self.note: Callable[..., Any] = self.on_fallback

    def on_fallback(self, *_: Any, **__: Any) -> None:
        return None


class _Check(Run):
    demand: Demand
    is_finite = True

    def inspect(self, node: Node, output: Tensor, operands: list[Tensor]) -> bool:
        if self.is_finite and node in self.demand.partly_read:
            gradients = _gradients(node, output, operands) if node in self.demand.rows else ()
            self.is_finite = all(map(is_finite, (output, *gradients)))
        return True


def _gradients(node: Node, output: Tensor, operands: list[Tensor]) -> list[Tensor]:
    """A finite value may have an infinite slope, as the root of a padded row's zeros has."""
    if node.call is None or not node.meta.requires_grad or node.kind not in ("fused", "pointwise"):
        return []
    wanted = [each.meta.requires_grad for each in node.inputs]
    found = recomputed(node.call.plain, operands, wanted, torch.zeros_like(output))
    return [each for each in found if each is not None]
