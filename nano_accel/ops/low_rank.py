"""A low-rank term with its dropout, scale and sum, as in LoRA. See csrc/gemm/low_rank.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nano_accel.ops import gemm, layouts
from nano_accel.ops.fusion import Forward, Gradients, Kernel
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library

# Above this, GEMMs are faster.
MOST_RANK = 32


class LowRank(Kernel):
    """`base + scale * linear(linear(x * mask * mask_scale, down), up)`.

    The operands are x, down and up, the mask if there is a `mask_scale`, and then any base. A
    weight that is `transposed` is given as (inputs, outputs).
    """

    def __init__(self, scale: float, mask_scale: float | None, transposed: Sequence[bool]) -> None:
        self._scale, self._mask_scale, self._transposed = scale, mask_scale, transposed
        self._base = 3 if mask_scale is None else 4
        self.saves, self.carries = range(self._base), (0, self._base)

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        *_, count, _, rank, outputs = term = self._term(operands, rows)
        base = operands[-1].contiguous() if len(operands) > self._base else None
        hidden, out = layouts.floats(count, rank), layouts.floats(*operands[0].shape[:-1], outputs)
        native_library.call("low_rank_forward", term, base, hidden, out)
        return Forward(out, (hidden,))

    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients:
        *_, inputs, rank, outputs = term = self._term(operands, rows)
        shapes = operands[0].shape, (rank, inputs), (outputs, rank)
        found = [layouts.floats(*shape) if wanted[n] else None for n, shape in enumerate(shapes)]
        if any(wanted[:3]):
            native_library.call("low_rank_backward", term, kept[0], grad.contiguous(), *found)
        for place, is_transposed in enumerate(self._transposed, 1):
            if is_transposed and (each := found[place]) is not None:
                found[place] = (
                    each.t().contiguous() if operands[place].is_contiguous() else each.t()
                )
        return [*found, *(grad if is_wanted else None for is_wanted in wanted[3:])]

    def _term(self, operands: Sequence[Tensor], rows: LiveRows | None) -> tuple[Any, ...]:
        """As `LowRank` in csrc/api/gemm.h."""
        x, down, up = operands[:3]
        down, up = down.t() if self._transposed[0] else down, up.t() if self._transposed[1] else up
        (rank, inputs), count = down.shape, x.numel() // x.shape[-1]
        mask = None if self._mask_scale is None else operands[3].contiguous()
        factors = x.contiguous(), mask, self._mask_scale or 0.0, gemm.matrix(down), gemm.matrix(up)
        listed = (None, count) if rows is None else (rows.index, rows.count)
        return *factors, self._scale, *listed, count, inputs, rank, up.shape[0]
