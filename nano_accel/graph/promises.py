"""Gives a value that the user can reach what plain's has: its strides, dtype and own memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nano_accel.graph.nodes import Meta, Node, ViewMeta
from nano_accel.ops import layouts
from nano_accel.system import autograd, copy_on_write, torch_private


def as_promised(node: Node, value: Tensor, operands: list[Tensor]) -> Tensor:
    address = torch_private.storage_address(value)
    is_own = all(torch_private.storage_address(each) != address for each in operands)
    is_a_view, base = type(node.meta) is ViewMeta, torch_private.base_of(value)
    if not (is_own and value.stride() == node.meta.strides and (is_a_view or base is None)):
        value, base = Promised.apply(value, node.meta, node.is_saved), None
    return value.view_as(value) if is_a_view and base is None else value


def unprofiled(value: Tensor, is_view: bool) -> tuple[Tensor, Tensor]:
    """The user's tensor, and a view of it for later steps.

    The profiler may keep a weak reference to each operand, and such a tensor can't be swapped.
    """
    with torch_private.hidden_from_profiler():
        own = value.view_as(value) if is_view else layouts.Relaid.apply(value, None)
        return own, own.view_as(own)


class Promised(autograd.Function):
    """If the value's own operator has saved it, backward reads what the user's copy has become."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, meta: Meta, is_saved: bool) -> Tensor:
        copy = value.new_empty_strided(value.shape, meta.strides, dtype=meta.dtype).copy_(value)
        if is_saved and ctx.needs_input_grad[0]:
            ctx.save_for_backward(copy, copy_on_write.shared(copy, Tensor.clone), value.data)
        return copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if saved := ctx.saved_tensors:  # a change in place raises here, as in plain
            copy, snapshot, value = saved
            with torch_private.unobserved():
                if not copy_on_write.is_unchanged(copy, snapshot):
                    value.data.copy_(copy.detach())
        return grad, None, None
