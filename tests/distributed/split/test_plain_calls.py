"""A call that workers share has the arguments that it was given, and its CPU kernel's layout."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.rand(6) + 0.5)

    def forward(self, x):
        return F.dropout(self.function(x * self.scale), 0.3)  # its mask follows the layout


def changed_lists(x):
    size, margins, order = [4, 9], [2, 0, 0, 0], [0, 1, 3, 2]
    y = F.pad(F.interpolate(x, size=size), margins, "reflect").permute(order)
    size[:], margins[:], order[:] = [9, 4], [0, 2, 0, 0], [0, 1, 2, 3]
    return y


CALLS = {
    "changed lists": changed_lists,
    "batch_norm": lambda x: F.batch_norm(x[:, 0].clone().mT, None, None, training=True),
    "max_pool1d": lambda x: F.max_pool1d(x[:, 0].detach().mT, 2) + x.sum((1, 2, 3))[:, None, None],
    "pad": lambda x: F.pad(x.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate"),
    "logsigmoid": lambda x: F.logsigmoid(x.mT),
    "floor": lambda x: torch.div(x.mT * 5, 2, rounding_mode="floor"),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_plains_result(name, workers):
    def step(model, x):
        output = model(x)
        output.square().sum().backward()
        return output.detach(), output.stride()

    oracle.check(lambda: (step, Scaled(CALLS[name]), torch.rand(7, 4, 6, 6)), workers)
