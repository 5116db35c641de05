"""`embedding` from a table that is also a head's weight, as in most language models.

PyTorch fills a whole gradient with zeros for the few rows that were looked up, and adds that to the
head's. Here those rows are added to the head's gradient, while it waits in autograd's engine.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.system import autograd, torch_private

# In the metadata of a table's node: a backward pass's number, and the memory of a gradient in that.
_WAITING = "nano_accel's waiting gradient"


def note_gradient(product: Any, place: int, grad: Tensor) -> None:
    """The backward of `product` is about to give `grad` for its operand at `place`."""
    notes = product.next_functions[place][0].metadata
    if _WAITING in notes and grad.is_contiguous() and _waiting(notes) is None:
        notes[_WAITING] = torch_private.backward_number(), weakref.ref(grad.untyped_storage())


def _waiting(notes: dict[str, Any]) -> torch.UntypedStorage | None:
    """Only the engine holds it, so it is gone if that has added it to another."""
    number, memory = notes[_WAITING] or (None, None)
    return memory() if memory and number == torch_private.backward_number() else None


def tied(index: Tensor, table: Tensor, padding: int | None) -> Tensor:
    output = _Embedding.apply(index, table, padding)
    if output.grad_fn is not None:
        output.grad_fn.next_functions[1][0].metadata.setdefault(_WAITING, None)
    return output


class _Embedding(autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.padding = table.shape, -1 if padding is None else padding % len(table)
        return F.embedding(index, table, padding).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        (index,), (rows, width) = ctx.saved_tensors, ctx.shape
        memory = _waiting(ctx.next_functions[1][0].metadata) if layouts.can_take(grad) else None
        if memory is None or memory.nbytes() != rows * width * grad.element_size():
            dense = torch.ops.aten.embedding_backward(grad, index, rows, ctx.padding, False, False)
            return None, dense, None
        # Each row's terms are summed first, as in plain.
        used, places = index.reshape(-1).unique(return_inverse=True)
        sums = grad.new_zeros(len(used), width).index_add_(0, places, grad.reshape(-1, width))
        sums[used == ctx.padding] = 0
        grad.new_empty(0).set_(memory, 0, ctx.shape, (width, 1)).index_add_(0, used, sums)
        return None, None, None
