"""Against float64, our error is at most 4 times plain float32's, but for the contract's bounds."""

import copy
import functools

import forcing
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")
SEEDS = range(3)


def step(model, x, seed):
    """The output, the input's gradient, and each parameter's."""
    x = x.detach().requires_grad_()
    output, learned = model(x), [p for p in model.parameters() if p.requires_grad]
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)) + 0.1
    return output, *torch.autograd.grad(output, [x, *learned], grad.to(x.dtype))


def errors(build, shape, turn, joined=False, kept=1):
    """Plain's and ours for each result: in norm, relative, as a root mean square over the seeds."""
    squares = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, x = build(), (torch.randn(shape) + 0.5) * (torch.rand(shape) < kept)
        runs = [step(copy.deepcopy(model).double(), x.double(), seed), step(model, x, seed)]
        with forcing.forced(turn):
            runs.append(accelerate(step)(model, x, seed))
        if joined:
            runs = [(*run[:2], torch.cat([grad.flatten() for grad in run[2:]])) for run in runs]
        exact, *rounded = runs
        pairs = [zip(run, exact, strict=True) for run in rounded]
        squares.append([[((a - b).norm() / b.norm()).item() ** 2 for a, b in run] for run in pairs])
    return torch.tensor(squares).mean(0).sqrt()


class Wrapped(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def alone(function):
    """A module without a parameter would be no model."""
    return Wrapped(lambda x, _: function(x), nn.PReLU().requires_grad_(False))


def attention(**options):
    return alone(lambda x: F.scaled_dot_product_attention(*x, **options))


def behind_a_convolution(norm):
    convolution = nn.Conv2d(24, 24, 1, groups=24, bias=False)
    nn.init.ones_(convolution.weight)
    return nn.Sequential(convolution.requires_grad_(False), norm)


OPERATORS = {
    "linear": (lambda: nn.Linear(1024, 384), (512, 1024)),
    "linear with zeros": (lambda: nn.Sequential(nn.ReLU(), nn.Linear(768, 256)), (256, 768)),
    "deep linear": (lambda: nn.Linear(5000, 4000), (32, 5000)),
    "narrow linear": (lambda: nn.Linear(48, 48), (8192, 48)),
    "attention": (attention, (3, 4, 4, 96, 64)),
    "causal attention": (lambda: attention(is_causal=True), (3, 4, 4, 96, 32)),
    "gelu": (lambda: alone(F.gelu), (64, 512)),
    "lstm": (lambda: Wrapped(lambda x, lstm: lstm(x)[0], nn.LSTM(32, 64, 2)), (24, 16, 32)),
    "3x3 convolution": (lambda: nn.Conv2d(32, 32, 3, padding=1), (8, 32, 28, 28)),
    "deep 3x3 convolution": (lambda: nn.Conv2d(256, 256, 3, padding=1), (4, 256, 8, 8)),
    "strided convolution": (lambda: nn.Conv2d(32, 64, 3, 2), (8, 32, 28, 28)),
    "1x1 convolution": (lambda: nn.Conv2d(256, 64, 1), (8, 256, 14, 14)),
    "first convolution": (lambda: nn.Conv2d(3, 32, 5, 2), (4, 3, 96, 96)),
    "depthwise convolution": (lambda: nn.Conv2d(32, 32, 3, groups=32), (8, 32, 40, 40)),
    "batch norm": (lambda: behind_a_convolution(nn.BatchNorm2d(24)), (8, 24, 40, 40)),
    "frozen batch norm": (lambda: behind_a_convolution(nn.BatchNorm2d(24).eval()), (8, 24, 40, 40)),
    "group norm": (lambda: behind_a_convolution(nn.GroupNorm(4, 24)), (3, 24, 40, 40)),
}


@pytest.mark.parametrize("turn", forcing.TURNS)
@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator(name, turn):
    plain, ours = errors(*OPERATORS[name], turn)
    assert (ours <= 4 * plain).all(), (ours, plain)


@pytest.mark.parametrize("kept", [0.002, 0.05])
def test_winograd_keeps_its_bound_on_sparse_inputs(kept):
    """Plain's sums have few terms there, and so round far less."""
    layer = functools.partial(nn.Conv2d, 64, 64, 3, padding=1, bias=False)
    assert (errors(layer, (4, 64, 14, 14), "first", kept=kept)[1] < 2e-6).all()


def test_winograd_keeps_its_bound_on_few_pixels():
    layer = functools.partial(nn.Conv2d, 256, 256, 3, padding=1, bias=False)
    assert (errors(layer, (4, 256, 4, 4), "first", kept=0.5)[1] < 2e-6).all()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def unit(inputs, out, size, activation, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out), activation())


def classifier(*layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def resnet():
    def block(n):
        return Residual(unit(n, n, 3, nn.SiLU), unit(n, n, 3, nn.Identity))

    stages = block(32), block(32), unit(32, 64, 3, nn.SiLU, 2), block(64), block(64)
    return classifier(unit(3, 32, 3, nn.SiLU), *stages, width=64)


def mobilenet():
    def block():
        wide = unit(24, 96, 1, nn.SiLU), unit(96, 96, 3, nn.SiLU, groups=96)
        return Residual(*wide, unit(96, 24, 1, nn.Identity))

    return classifier(unit(3, 24, 3, nn.SiLU), block(), block(), block(), width=24)


def denoiser():
    def block():
        return Residual(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))

    return nn.Sequential(nn.Conv2d(3, 32, 3), block(), block(), block(), nn.Conv2d(32, 3, 3))


def only_convolutions():
    layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.GELU()) for _ in range(5)]
    return nn.Sequential(nn.Conv2d(3, 32, 3), *(layer for pair in layers for layer in pair))


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 3)


# Smooth activations: a ReLU whose input rounds to the other side of 0 is luck, and hides the rest.
MODELS = {
    **dict.fromkeys((resnet, mobilenet, denoiser, only_convolutions), (8, 3, 32, 32)),
    transformer: (8, 48, 64),
}


@pytest.mark.parametrize("turn", ["first", "second"])
@pytest.mark.parametrize("build", MODELS)
def test_whole_models(build, turn):
    plain, ours = errors(build, MODELS[build], turn, joined=True)
    assert (ours <= 4 * plain).all(), (ours, plain)
