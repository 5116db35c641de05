"""Implementations of `nn.LSTM`, without packed sequences or a projection."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.autotune import magnitude
from nano_accel.ops import gemm, layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, gemm_dtype
from nano_accel.ops.dropout import dropped
from nano_accel.ops.fallback import recomputed
from nano_accel.system import cpus, native_library

_FEWEST_MACS = 1 << 23


def candidates(
    input: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Candidates | None:
    if input.dim() != 3 or len(hx) != 2 or (dtype := gemm_dtype(input, *hx, *params)) is None:
        return None
    steps, count, inputs = input.transpose(0, int(batch_first)).shape
    width, directions, p = hx[1].shape[-1], 1 + bidirectional, float(dropout) if train else 0.0
    shapes: list[Any] = [(num_layers * directions, count, width)] * 2
    for size in [inputs] * directions + [directions * width] * directions * (num_layers - 1):
        shapes += [(4 * width, size), (4 * width, width), *[(4 * width,)] * 2 * has_biases]
    if [each.shape for each in (*hx, *params)] != shapes or width % layouts.CHANNELS:
        return None
    if 4 * width * steps * count * min(width, inputs) < _FEWEST_MACS:
        return None

    def usual(p: float, x: Tensor, state: Tensor, cell: Tensor, *weights: Tensor) -> Any:
        options = has_biases, num_layers, p, train, bidirectional, batch_first
        return torch.lstm(x, (state, cell), weights, *options)

    implementations: dict[str, Implementation] = {"PyTorch": usual}
    if dtype is torch.bfloat16 and not cpus.has_native(dtype):
        implementations.clear()  # oneDNN may refuse it
    implementations["ours"] = functools.partial(_layers, dtype, directions, batch_first)
    sizes = f"{magnitude(steps)}x{magnitude(count)}"
    key = f"lstm {inputs} to {num_layers}x{directions}x{width} on {sizes} {dtype}"
    tensors = input, *hx, *params
    return Candidates(
        key, (p, *tensors), implementations, {"ours"}, True, timed=lambda: (0.0, *tensors)
    )


def _layers(
    dtype: torch.dtype, directions: int, batch_first: bool, p: float, x: Tensor, *others: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    states, cells, *weights = others
    # As in plain, what is saved is a copy of whatever is not contiguous, with the steps first.
    x = (x.transpose(0, 1) if batch_first else x).contiguous()
    states, cells, each = states.contiguous(), cells.contiguous(), len(weights) // len(states)
    last_states, last_cells = [], []
    for first in range(0, len(states), directions):
        if first and p:
            x = dropped(x, p)
        outputs = []
        for place in range(first, first + directions):
            weight_ih, weight_hh, *biases = weights[place * each : (place + 1) * each]
            own = weight_ih, weight_hh, biases[0] + biases[1] if biases else None
            given = x.flip(0) if place > first else x
            output, cell = Layer.apply(dtype, given, states[place], cells[place], *own)
            outputs.append(output.flip(0) if place > first else output)
            last_states.append(output[-1])
            last_cells.append(cell)
        x = torch.cat(outputs, -1) if directions > 1 else outputs[0]
    ends = torch.stack(last_states), torch.stack(last_cells)
    return x.transpose(0, 1) if batch_first else x, *ends


class Layer(torch.autograd.Function):
    """One direction of one layer. csrc/rnn/lstm.c has the method.

    From `x` of (steps, count, inputs) to each step's state and the last cell, as `dtype`.
    """

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *operands: Tensor) -> tuple[Tensor, Tensor]:
        x, state, cell, weight_ih, weight_hh, bias = operands
        gates = gemm.multiply(gemm.rows_of(x), weight_ih.contiguous().t(), bias, dtype)
        states = gates.new_empty(len(x) + 1, *state.shape)
        cells = layouts.floats(*states.shape)
        states[0], cells[0] = state, cell
        weights = weight_hh.to(dtype).contiguous()
        native_library.call("lstm_forward", gates, weights, states, cells, _shape(states))
        output = states[1:].clone()
        # oneDNN saves its output, so in plain a change to it is an error.
        ctx.save_for_backward(*operands, output, gates, states, cells)
        return output, cells[-1].to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        *operands, _, gates, states, cells = ctx.saved_tensors
        if not (layouts.can_take(grad) and layouts.can_take(grad_cell)):
            return None, *recomputed(_plain, operands, ctx.needs_input_grad[1:], grad, grad_cell)
        (x, _, _, weight_ih, weight_hh, _), wanted = operands, ctx.needs_input_grad[1:]
        grad_gates, grad_initial = torch.empty_like(gates), layouts.floats(2, *grad_cell.shape)
        grad_initial[0], grad_initial[1] = 0, grad_cell
        weights, rows = weight_hh.t().to(gates.dtype).contiguous(), gemm.rows_of
        saved = gates, weights, cells, rows(grad)
        native_library.call("lstm_backward", *saved, grad_gates, *grad_initial, _shape(states))
        found: list[Tensor | None] = [
            None,
            *(each.clone() for each in grad_initial),
            None,
            None,
            None,
        ]
        if wanted[0]:
            found[0] = gemm.multiply(grad_gates, weight_ih.contiguous(), None, x.dtype).view(
                x.shape
            )
        for place, given in ((3, x), (4, states[:-1])):
            if wanted[place]:
                found[place] = gemm.multiply(
                    grad_gates.t(), rows(given), None, operands[place].dtype
                )
        if wanted[5]:
            found[5] = gemm.bias_gradient(grad_gates)
        return None, *found


def _shape(states: Tensor) -> tuple[int, ...]:
    return len(states) - 1, *states.shape[1:], layouts.is_bf16(states)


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


def _needs_lstm(models: Sequence[nn.Module], parameters: Sequence[Tensor]) -> str | None:
    found = any(isinstance(layer, nn.LSTM) for model in models for layer in model.modules())
    return None if found else "the model has no LSTM"


OPERATORS = [
    Operator(
        "lstm",
        torch.lstm,
        candidates,
        "large LSTMs run in the faster of oneDNN and our own kernel",
        skip_reason=_needs_lstm,
    ),
]
