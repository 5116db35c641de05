"""Matrix products, alone and in batches."""

from __future__ import annotations

from typing import Any

import torch

from nano_accel.ir.nodes import Matmul, View
from nano_accel.ops.lowerings.builder import Builder, lowers, require


def multiply(b: Builder, result: View, left: View, right: View, addend: View | None = None) -> None:
    views = [result, left, right, *([addend] if addend else [])]
    require(all(each.dtype is torch.float32 and each.numel for each in views))
    require(result.is_contiguous and result.buffer not in (left.buffer, right.buffer))
    result, left, right = (each.unsqueezed(0, 3 - len(each.shape)) for each in views[:3])
    if addend and (addend := addend.expanded(result.shape)).strides[2] != 1:
        addend = b.copy(result, addend)
    b.nodes.append(Matmul(result, _factor(b, left), _factor(b, right), addend))


@lowers("mm", "bmm")
def _mm(b: Builder, left: View, right: View) -> None:
    multiply(b, b.result, left, right)


@lowers("addmm", "baddbmm")
def _addmm(b: Builder, addend: View, left: View, right: View, **scales: Any) -> None:
    require({*scales.values()} <= {1})
    multiply(b, b.result, left, right, addend)


def _factor(b: Builder, x: View) -> View:
    (_, rows, columns), (step, down, across) = x.shape, x.strides
    if across == 1 or columns == 1:
        return x.strided(x.shape, (step, down if rows > 1 else columns, 1))
    if down == 1 and across >= rows:
        return x
    return b.copy(b.new(x.shape), x)
