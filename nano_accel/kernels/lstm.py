"""Ways to compute `nn.LSTM`, without packed sequences or a projection."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel import cpus
from nano_accel.kernels import native
from nano_accel.kernels.dropout import dropped
from nano_accel.kernels.offer import Offer, Way, product_dtype
from nano_accel.kernels.recurrence import Recurrence
from nano_accel.tuning import magnitude

_FEWEST_PRODUCTS = 1 << 23


def offer(
    input: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Offer | None:
    if input.dim() != 3 or len(hx) != 2 or (dtype := product_dtype(input, *hx, *params)) is None:
        return None
    steps, count, inputs = input.transpose(0, int(batch_first)).shape
    width, sides, chance = hx[1].shape[-1], 1 + bidirectional, float(dropout) if train else 0.0
    shapes: list[Any] = [(num_layers * sides, count, width)] * 2
    for size in [inputs] * sides + [sides * width] * sides * (num_layers - 1):
        shapes += [(4 * width, size), (4 * width, width), *[(4 * width,)] * 2 * has_biases]
    if [each.shape for each in (*hx, *params)] != shapes or width % native.CHANNELS:
        return None
    if 4 * width * steps * count * min(width, inputs) < _FEWEST_PRODUCTS:
        return None

    def usual(chance: float, x: Tensor, state: Tensor, cell: Tensor, *weights: Tensor) -> Any:
        options = has_biases, num_layers, chance, train, bidirectional, batch_first
        return torch.lstm(x, (state, cell), weights, *options)

    ways: dict[str, Way] = {"PyTorch": usual}
    if dtype is torch.bfloat16 and not cpus.has_native(dtype):
        ways.clear()  # oneDNN may refuse it
    ways["ours"] = functools.partial(_layers, dtype, sides, batch_first)
    sizes = f"{magnitude(steps)}x{magnitude(count)}"
    question = f"lstm {inputs} to {num_layers}x{sides}x{width} on {sizes} {dtype}"
    tensors = input, *hx, *params
    return Offer(question, (chance, *tensors), ways, {"ours"}, True, timed=lambda: (0.0, *tensors))


def _layers(
    dtype: torch.dtype, sides: int, batch_first: bool, chance: float, x: Tensor, *others: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    states, cells, *weights = others
    # As in plain, what is saved is a copy of whatever is not contiguous, with the steps first.
    x = (x.transpose(0, 1) if batch_first else x).contiguous()
    states, cells, each = states.contiguous(), cells.contiguous(), len(weights) // len(states)
    last_states, last_cells = [], []
    for first in range(0, len(states), sides):
        if first and chance:
            x = dropped(x, chance)
        outputs = []
        for place in range(first, first + sides):
            from_input, from_state, *biases = weights[place * each : (place + 1) * each]
            own = from_input, from_state, biases[0] + biases[1] if biases else None
            given = x.flip(0) if place > first else x
            output, cell = Recurrence.apply(dtype, given, states[place], cells[place], *own)
            outputs.append(output.flip(0) if place > first else output)
            last_states.append(output[-1])
            last_cells.append(cell)
        x = torch.cat(outputs, -1) if sides > 1 else outputs[0]
    ends = torch.stack(last_states), torch.stack(last_cells)
    return x.transpose(0, 1) if batch_first else x, *ends
