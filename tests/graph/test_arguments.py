"""A deferred call has the arguments that it was given, and the layout that PyTorch would give."""

import pytest
import torch
import torch.nn.functional as F
from models import learn
from torch import nn


class After(nn.Conv2d):
    """Hands `function` an image that the graph has recorded."""

    def __init__(self, function):
        super().__init__(16, 16, 3, padding=1)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)) / 10


def changed_after(function, given, later):
    def call(x):
        argument = [*given]
        y = function(x, argument)
        argument[:] = later
        return y

    return call


LISTS = {
    "size": (lambda x, size: F.interpolate(x, size=size), [12, 12], [6, 24]),
    "scale": (lambda x, scale: F.interpolate(x, scale_factor=scale), [2.0, 1.0], [1.0, 2.0]),
    "window": (F.max_pool2d, [2, 2], [2, 1]),
    "stride": (lambda x, stride: F.avg_pool2d(x, 2, stride=stride), [2, 2], [1, 1]),
    "margins": (lambda x, margins: F.pad(x, margins, "reflect"), [2, 0, 0, 0], [0, 2, 0, 0]),
    "order": (torch.permute, [0, 1, 3, 2], [0, 1, 2, 3]),
    "summed": (torch.sum, [2], [3]),
    "sections": (lambda x, sizes: x.split(sizes, 1)[0], [4, 12], [12, 4]),
    "padding": (lambda x, n: F.conv2d(x, torch.ones(2, 16, 3, 3), padding=n), [1, 0], [0, 1]),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_may_change_after_the_call(as_plain, name):
    def twice(model, x):
        return learn(model, x), model(x)  # the second call finds the first one's plan

    report = as_plain(twice, After(changed_after(*LISTS[name])), torch.randn(4, 16, 6, 6))
    assert "graph" in report.uses


def test_a_list_of_tensors_may_change_after_the_call(as_plain):
    def grow(x):
        features = [x]
        for _ in range(3):
            features.append(torch.cat(features, 1).tanh())
        return features[-1]

    assert "graph" in as_plain(learn, After(grow), torch.randn(2, 16, 6, 6)).uses


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool1d(x, 2),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.adaptive_avg_pool1d(x, 3),
        lambda x: F.pad(x, (1, 1), "replicate"),
        lambda x: F.interpolate(x, scale_factor=2.0),
    ],
)
def test_dropout_after_a_function_of_transposed_tokens_has_plains_mask(as_plain, function):
    def shorten(x):
        return F.dropout(function(x.flatten(2).mT.contiguous().mT).mT, 0.3)

    assert "graph" in as_plain(learn, After(shorten), torch.randn(2, 16, 6, 6)).uses


@pytest.mark.parametrize("disable", [[], ["graph"]])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("scale", [1.02, 2.02, 2.0, 0.7])
def test_interpolation_reads_plains_pixels(as_plain, scale, mode, disable):
    model = After(lambda x: F.interpolate(x, scale_factor=scale, mode=mode) / 4)
    report = as_plain(learn, model, torch.randn(1, 16, 40, 40), disable=disable)
    assert "channels_last" in report.uses
