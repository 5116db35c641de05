import functools

import torch
from torch import nn

from kernel_cases.comparison import with_gradients
from nano_accel.ops import recurrent


def layer(cell, layer_type, dtype):
    """Whole vectors and a part of one, both directions, and packed sequences."""
    for width, batch_sizes in ((48, None), (21, None), (35, torch.tensor([23, 23, 9, 2, 1]))):
        weights = [each.detach() for each in layer_type(20, width, bidirectional=True).parameters()]
        x = torch.randn(5, 23, 20) if batch_sizes is None else torch.randn(58, 20)
        states = torch.randn(cell.states, 2, 23, width).unbind()
        hx, options = states if cell.states > 1 else states[0], (True, 1, 0.0, True, True)
        if batch_sizes is None:
            call = recurrent.parsed(cell, (x, hx, weights, *options, False))
        else:
            call = recurrent.parsed(cell, (x, batch_sizes, hx, weights, *options))
        implementations = recurrent.candidates_for(call, dtype, False).implementations
        yield from with_gradients(
            functools.partial(_joined, implementations["ours"]),
            functools.partial(_joined, implementations["PyTorch"]),
            *call.tensors,
        )


def _joined(implementation, *tensors):
    return torch.cat([each.flatten() for each in implementation(0.0, *tensors)])


CASES = {
    "lstm_layer": functools.partial(layer, recurrent.LSTM, nn.LSTM),
    "gru_layer": functools.partial(layer, recurrent.GRU, nn.GRU),
}
