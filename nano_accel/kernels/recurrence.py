"""One direction of one LSTM layer. csrc/rnn/lstm.c has the method."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import matmul, native, totals
from nano_accel.kernels.fallback import recomputed


class Recurrence(torch.autograd.Function):
    """From `x` of (steps, count, inputs) to each step's state and the last cell, as `dtype`."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *operands: Tensor) -> tuple[Tensor, Tensor]:
        x, state, cell, from_input, from_state, bias = operands
        gates = matmul.product(matmul.rows_of(x), from_input.contiguous().t(), bias, dtype)
        states = gates.new_empty(len(x) + 1, *state.shape)
        cells = native.floats(*states.shape)
        states[0], cells[0] = state, cell
        weights = from_state.to(dtype).contiguous()
        native_library.call("lstm_forward", gates, weights, states, cells, _shape(states))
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
        weights, rows = from_state.t().to(gates.dtype).contiguous(), matmul.rows_of
        saved = gates, weights, cells, rows(grad)
        native_library.call("lstm_backward", *saved, slopes, *firsts, _shape(states))
        found: list[Tensor | None] = [None, *(each.clone() for each in firsts), None, None, None]
        if wanted[0]:
            found[0] = matmul.product(slopes, from_input.contiguous(), None, x.dtype).view(x.shape)
        for place, given in ((3, x), (4, states[:-1])):
            if wanted[place]:
                found[place] = matmul.product(slopes.t(), rows(given), None, operands[place].dtype)
        if wanted[5]:
            found[5] = totals.by_channel(slopes)
        return None, *found


def _shape(states: Tensor) -> tuple[int, ...]:
    return len(states) - 1, *states.shape[1:], native.is_bf16(states)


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
