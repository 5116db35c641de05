"""Cross-entropy of each row of a large head's logits. csrc/loss has the method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.fusion import Forward, Gradients, Kernel, Unfit
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library


class CrossEntropy(Kernel):
    """Takes logits of (rows, classes), and labels that are known to be in range."""

    saves = 0, 1

    def __init__(self, ignore_index: int, smoothing: float, reduction: str) -> None:
        self.ignore_index, self._smoothing, self._reduction = ignore_index, smoothing, reduction

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        """`rows` are the logits' here."""
        logits, labels = operands
        losses, normalizers = layouts.floats(len(labels)), layouts.floats(len(labels), 2)
        problem = self._problem(logits, labels, rows is not None)
        native_library.call("cross_entropy_forward", problem, losses, normalizers)
        count = int(labels.ne(self.ignore_index).sum()) if self._reduction == "mean" else 1
        output = losses if self._reduction == "none" else losses.sum() / count
        return Forward(output, (normalizers,), count)

    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients:
        logits, labels = operands
        by_row, found = (grad / state).expand(len(labels)), layouts.floats(*logits.shape)
        given = *kept, by_row, by_row.stride(0), found
        native_library.call("cross_entropy_backward", self._problem(logits, labels, True), *given)
        return found, None

    def _problem(self, logits: Tensor, labels: Tensor, skips: bool) -> tuple[Any, ...]:
        """As `CrossEntropy` in csrc/api/loss.h."""
        if logits.stride(1) != 1:
            raise Unfit
        given = logits, logits.stride(0), labels.contiguous(), *logits.shape
        return *given, self.ignore_index, self._smoothing, skips
