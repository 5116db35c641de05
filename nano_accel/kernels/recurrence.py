"""One direction of one LSTM layer. recurrence.c has the method."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.kernels import matmul, native, totals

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
        ctx.save_for_backward(*operands, gates, states, cells)
        return states[1:].clone(), cells[-1].to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        *operands, gates, states, cells = ctx.saved_tensors
        if not (native.can_take(grad) and native.can_take(grad_cell)):
            return None, *_differentiable_backward(grad, grad_cell, *operands)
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


def _differentiable_backward(grad: Tensor, grad_cell: Tensor, *operands: Any) -> tuple[Any, ...]:
    """Runs the layer again, and back, in PyTorch's operators and in float32."""
    x, state, cell, from_input, from_state = (each.float() for each in operands[:-1])
    bias = None if operands[-1] is None else operands[-1].float()
    steps, states = [], []
    for sums in F.linear(x, from_input, bias):
        first, second, third, last = (sums + state @ from_state.t()).chunk(4, 1)
        gates = first.sigmoid(), second.sigmoid(), third.tanh(), last.sigmoid()
        states.append(state)
        before, cell = cell, gates[1] * cell + gates[0] * gates[2]
        steps.append((*gates, before, cell.tanh()))
        state = gates[3] * steps[-1][-1]
    to_state, to_cell, found = torch.zeros_like(state), grad_cell.float(), []
    for step, (taken, kept, new, let_out, before, shown) in reversed([*enumerate(steps)]):
        to_state = to_state + grad[step]
        to_cell = to_cell + to_state * let_out * (1 - shown.square())
        parts = (
            to_cell * new * taken * (1 - taken),
            to_cell * before * kept * (1 - kept),
            to_cell * taken * (1 - new.square()),
            to_state * shown * let_out * (1 - let_out),
        )
        found.append(torch.cat(parts, 1))
        to_state, to_cell = found[-1] @ from_state, to_cell * kept
    slopes = torch.cat(found[::-1])
    by_weight = (slopes.t() @ torch.cat(given) for given in (x.unbind(), states))
    to_x, to_bias = (slopes @ from_input).reshape(x.shape), None if bias is None else slopes.sum(0)
    return to_x, to_state, to_cell, *by_weight, to_bias
