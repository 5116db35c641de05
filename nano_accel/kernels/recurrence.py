"""One direction of one LSTM layer. recurrence.c has the method."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import matmul, native, totals
from nano_accel.kernels.fallback import recomputed

# The most sequences that a thread takes at once, and GAP as in recurrence.c.
_GROUP, _GAP = 48, 16


class Recurrence(torch.autograd.Function):
    """From `x` of (steps, count, inputs) to each step's state and the last cell, as `dtype`."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *operands: Tensor) -> tuple[Tensor, Tensor]:
        x, state, cell, from_input, from_state, bias = operands
        gates = matmul.product(matmul.rows_of(x), from_input.contiguous().t(), bias, dtype)
        states = gates.new_empty(len(x) + 1, *state.shape)
        cells = native.floats(*states.shape)
        states[0], cells[0] = state, cell
        _call("run", cells, gates, _panels(from_state.t(), dtype), states, cells)
        output = states[1:].clone()
        # oneDNN saves its output, so in plain a change to it is an error.
        ctx.save_for_backward(*operands, output, gates, states, cells)
        return output, cells[-1].to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        *operands, _, gates, states, cells = ctx.saved_tensors
        if not (native.can_take(grad) and native.can_take(grad_cell)):
            return None, *recomputed(_plain, operands, ctx.needs_input_grad[1:], grad, grad_cell)
        (x, _, _, from_input, from_state, _), wanted = operands, ctx.needs_input_grad[1:]
        slopes, firsts = torch.empty_like(gates), native.floats(2, *grad_cell.shape)
        firsts[0], firsts[1] = 0, grad_cell
        weights, rows = _panels(from_state, gates.dtype), matmul.rows_of
        _call("run_back", cells, gates, weights, cells, rows(grad), slopes, *firsts)
        found: list[Tensor | None] = [None, *(each.clone() for each in firsts), None, None, None]
        if wanted[0]:
            found[0] = matmul.product(slopes, from_input.contiguous(), None, x.dtype).view(x.shape)
        for place, given in ((3, x), (4, states[:-1])):
            if wanted[place]:
                found[place] = matmul.product(slopes.t(), rows(given), None, operands[place].dtype)
        if wanted[5]:
            found[5] = totals.by_channel(slopes)
        return None, *found


def _panels(right: Tensor, dtype: torch.dtype) -> Tensor:
    """A right factor as [columns / 16][words][16], where a word is a float or a pair of bf16."""
    words = right.t().to(dtype).contiguous().view(torch.float32)
    return words.unflatten(0, (-1, 16)).transpose(1, 2).contiguous()


def _call(name: str, cells: Tensor, gates: Tensor, *tensors: Tensor) -> None:
    (steps, count, width), threads = cells[1:].shape, torch.get_num_threads()
    groups = -(-count // (threads * _GROUP)) * threads
    group = -(-count // (2 * groups)) * 2
    room = group * (5 * width + _GAP)
    sizes = steps, count, width, native.is_bf16(gates), group
    native.call("recurrence", name, gates, *tensors, *sizes, native.floats(threads, room), room)


def _plain(x: Tensor, state: Tensor, cell: Tensor, *weights: Any) -> tuple[Tensor, Tensor]:
    """The layer in PyTorch's operator, and in float32."""
    x, state, cell, *given = (
        each.float() for each in (x, state, cell, *weights) if each is not None
    )
    has_bias = len(given) == 3
    given += [torch.zeros_like(given[-1])] * has_bias
    options = has_bias, 1, 0.0, True, False, False
    output, _, last = torch.lstm(x, (state[None], cell[None]), given, *options)
    return output, last[0]
