import torch
from torch import nn

from kernel_cases.comparison import with_gradients
from nano_accel.ops import lstm


def lstm_layer(dtype):
    layer = nn.LSTM(20, 48)
    weights = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0
    yield from with_gradients(
        lambda *operands: lstm.Layer.apply(dtype, *operands)[0],
        lambda *operands: lstm._plain(*operands)[0],
        *(torch.randn(5, 23, 20), *torch.randn(2, 23, 48), *(each.detach() for each in weights)),
    )


CASES = {"lstm_layer": lstm_layer}
