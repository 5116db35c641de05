"""Views that tile a tensor, as a query, a key and a value do, with one gradient for them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir import strides
from nano_accel.ops import layouts
from nano_accel.ops.fallback import recomputed
from nano_accel.system import torch_private

View = Callable[[Tensor], Tensor]


def parts_of(views: Sequence[View], x: Tensor) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and x.requires_grad and strides.is_dense(x.shape, x.stride()):
        return _Parts.apply(views, x)
    return [view(x) for view in views]


def new_like(parts: Sequence[Tensor]) -> list[Tensor] | None:
    """If they tile one piece of memory: new tensors that tile another in the same way."""
    first, offsets = parts[0], [int(each.storage_offset()) for each in parts]
    memory = torch_private.storage_address(first), first.shape, first.stride()
    if any((torch_private.storage_address(x), x.shape, x.stride()) != memory for x in parts[1:]):
        return None
    if not strides.are_tiles(first.shape, first.stride(), offsets):
        return None
    whole = first.new_empty(len(parts) * first.numel())
    return [whole.as_strided(*memory[1:], offset - min(offsets)) for offset in offsets]


class _Parts(torch.autograd.Function):
    """The gradient lies as the tensor does, so that the views before it have nothing to copy."""

    @staticmethod
    def forward(ctx: Any, views: Sequence[View], x: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        parts, start = tuple(view(x).detach() for view in views), x.storage_offset()
        ctx.places = [(each.shape, each.stride(), each.storage_offset() - start) for each in parts]
        ctx.views, ctx.form = views, (x.shape, x.stride())
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        given = {place: grad for place, grad in enumerate(grads) if grad is not None}
        if not given:
            return None, None
        first = next(iter(given.values()))
        if not all(map(layouts.can_take, given.values())):
            zeros = torch.zeros(ctx.form[0], dtype=first.dtype, device="cpu")
            views = [ctx.views[place] for place in given]
            return None, *recomputed(
                lambda x: [f(x) for f in views], [zeros], [True], *given.values()
            )  # type: ignore[return-value]
        starts = {_start(grad, *ctx.places[place][1:]) for place, grad in given.items()}
        if len(given) == len(grads) and len(starts) == 1 and (start := starts.pop()):
            return None, first.as_strided(ctx.form[0], ctx.form[1], start[1])
        whole = first.new_empty_strided(*ctx.form)
        for place, grad in zip(ctx.places, grads, strict=True):
            part = whole.as_strided(*place)
            part.zero_() if grad is None else part.copy_(grad)
        return None, whole


def _start(grad: Tensor, steps: strides.Sizes, offset: int) -> tuple[int, int] | None:
    """If it lies as its part does: the memory, and the offset in that, of the whole gradient."""
    is_alike = strides.are_alike(grad.shape, grad.stride(), steps)
    start = int(grad.storage_offset()) - offset
    is_plain = is_alike and start >= 0 and not grad.is_neg()
    return (torch_private.storage_address(grad), start) if is_plain else None
