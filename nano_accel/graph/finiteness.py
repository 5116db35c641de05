"""Finds out whether a graph makes a NaN or an infinity in rows that nothing reads.

In plain, such a value reaches the weights' gradients, so those rows must not be skipped. They are
computed beside the run, so that a model's first call has the same bits as any later one would.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.demand import MOVES, Demand
from nano_accel.graph.nodes import Node
from nano_accel.graph.run import Plan, Run
from nano_accel.graph.walk import Host
from nano_accel.ir import expression
from nano_accel.ops import gemm, layouts, linear
from nano_accel.ops.fallback import recomputed
from nano_accel.ops.pointwise import Pointwise


class CheckedRun(Run):
    """It starts again with every row, unless those are finite, and so are their slopes."""

    may_replay = False

    def __init__(
        self, plan: Plan, inputs: Mapping[int, Tensor], host: Host, demand: Demand
    ) -> None:
        super().__init__(plan, inputs, host, demand)
        self.is_finite = True
        # The values that are wanted with all their rows, and those that are at hand.
        self._wanted: set[Node] = set()
        self._whole: dict[Node, Tensor] = {}
        for node in reversed(plan.graph.nodes):
            is_safe = node.kind in (*MOVES, "linear") and self._wanted.isdisjoint(node.users)
            if node in demand.rows and not is_safe:
                self._wanted.add(node)

    def inspect(self, node: Node, output: Tensor, operands: list[Tensor]) -> bool:
        if self.rows and node in self._wanted:
            self.is_finite = self._is_finite_in_every_row(node, output, operands)
            if not self.is_finite:
                return False
        return super().inspect(node, output, operands)

    @torch.no_grad()
    def _is_finite_in_every_row(self, node: Node, part: Tensor, operands: list[Tensor]) -> bool:
        assert node.call is not None
        given = zip(node.inputs, operands, strict=True)
        operands = [self._whole.get(each, x).detach() for each, x in given]
        self._whole = {each: x for each, x in self._whole.items() if each in self.values}
        if node.kind == "linear" and min(operands[1].shape) > 1:
            output = _filled_in(part, ~self.rows[node].flags, node.options["transposed"], *operands)
        else:
            output = node.call.plain(*operands)
        self._whole[node] = output
        return node.kind in MOVES or all(
            map(layouts.is_finite, (output, *_slopes(node, output, operands)))
        )


def _filled_in(
    part: Tensor, skipped: Tensor, is_transposed: bool, x: Tensor, matrix: Tensor, bias: Any = None
) -> Tensor:
    """A copy of a product's result, with the rows that it has skipped."""
    operands = gemm.rows_of(x)[skipped], matrix.t() if is_transposed else matrix, bias
    rows = linear.candidates_for_rows(*operands, None).implementations["GEMM"](*operands)
    return gemm.rows_of(part).index_put((skipped,), rows).view(part.shape)


def _slopes(node: Node, output: Tensor, operands: list[Tensor]) -> list[Tensor]:
    """What a gradient of zero becomes: the root of a padded row's zeros has an infinite slope."""
    if node.call is None or not node.meta.requires_grad or node.kind not in ("fused", "pointwise"):
        return []
    kernel = node.options.get("kernel")
    parts = expression.in_order([kernel.root]) if isinstance(kernel, Pointwise) else ()
    if kernel and not any(part.operation in expression.STEEP for part in parts):
        return []
    wanted = [each.meta.requires_grad for each in node.inputs]
    found = recomputed(node.call.plain, operands, wanted, torch.zeros_like(output))
    return [each for each in found if each is not None]
