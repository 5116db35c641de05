"""What is exact in plain is exact in a fused pass, and a kink has the installed release's slope."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nano_accel import accelerate


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.filters = function, nn.Parameter(torch.ones(1, 1, 1, 1))

    def forward(self, *operands):
        return self.function(*operands)


def results(function, *operands, operator="pointwise", **flags):
    """The value and the operands' gradients, ours and then plain's."""

    def run():
        given = [each.clone().requires_grad_() for each in operands]
        output = Calls(function)(*given)
        return output, *torch.autograd.grad(output, given, torch.ones_like(output))

    fast = accelerate(run, **flags)
    found = fast()
    assert operator in fast.report.operators
    return found, run()


def constant_rows(width):
    return torch.linspace(-7.3, 100.1, 50)[:, None].repeat(1, width)


@pytest.mark.parametrize("divisor", [41, 47, 0.1, 6, 255, -49, 4, 2.0**-140, 0])
def test_a_quotient_by_a_number_is_rounded_once(divisor):
    x = torch.arange(-300.0, 300) * divisor
    for ours, plain in zip(*results(lambda x: x.relu() / divisor * 3, x), strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a + (-x) * a,
        lambda x, a: x * a + a * -x,
        lambda x, a: x * 0.1 * 0.3 / 7 + a,
        lambda x, a: (41 / x) * a,
        lambda x, a: F.hardsigmoid(x) + F.hardswish(a),
        lambda x, a: x**3 - a**2 + x**-1,
    ],
)
def test_arithmetic_rounds_where_plain_does(function):
    torch.manual_seed(0)
    (ours, *_), (plain, *_) = results(function, torch.randn(20, 64) * 3, torch.randn(20, 64))
    assert torch.equal(ours, plain)


def test_gradients_that_cancel_are_zero():
    x, a = torch.randn(20, 64), torch.randn(20, 64)
    (_, ours, *_), (_, plain, *_) = results(lambda x, a, b: (x * a - x * b) * 0.3, x, a, a)
    assert not plain.any() and not ours.any()


@pytest.mark.parametrize("width", [3, 41, 100, 768, 5000])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-12),
        lambda x: x.var(-1, keepdim=True) * 1e12 + x * 0,
    ],
    ids=["layer_norm", "var"],
)
def test_a_constant_row_has_no_variance(function, width):
    (ours, *_), (plain, *_) = results(lambda x: function(x * 1), constant_rows(width))
    assert not plain.any() and not ours.any()


@pytest.mark.parametrize("width", [41, 47, 55])
def test_a_whole_mean_is_whole(width):
    x = torch.arange(200.0)[:, None] + torch.arange(width) - width // 2
    (ours, *_), (plain, *_) = results(lambda x: x * 1 - (x * 1).mean(-1, keepdim=True), x)
    assert torch.equal(plain, plain.round()) and torch.equal(ours, plain)


def test_a_variance_survives_a_mean_that_float32_lacks():
    x = 2.0**23 + torch.arange(64.0).remainder(2).repeat(4, 1)
    (ours, *_), (plain, *_) = results(lambda x: (x * 1).var(-1, keepdim=True) + x * 0, x)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("disable", [[], ["graph"]])
@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_a_constant_channel_has_no_variance(name, disable):
    variance = torch.ones(16)

    def normalise(x):
        x = F.conv2d(x, torch.ones(16, 1, 1, 1), groups=16)
        if name == "group_norm":
            return F.group_norm(x, 8, eps=1e-12)
        return F.batch_norm(x, torch.zeros(16), variance, training=True, momentum=1.0, eps=1e-12)

    x = torch.linspace(-7.3, 100.1, 8).repeat_interleave(2)[:, None, None].repeat(5, 1, 97, 101)
    with accelerate(disable=disable) as report:
        output = Calls(normalise)(x)
    assert name in report.operators and not output.any()
    assert name == "group_norm" or not variance.any()


def test_a_low_rank_term_is_scaled_by_one_number_at_a_time():
    def adapted(x, down, up):
        return (x @ down) @ up * 0.1 * 0.7 * 41

    operands = torch.arange(800.0).view(50, 16), torch.ones(16, 2), torch.ones(2, 16)
    (ours, *_), (plain, *_) = results(adapted, *operands, operator="matmul")
    assert torch.equal(ours, plain)


@pytest.mark.parametrize(
    "function",
    [
        *(F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.hardsigmoid, F.hardswish, torch.abs),
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(min=0.1),
        lambda x: x.clip(max=-1),
        lambda x: x.clamp_(1, 1),
        lambda x: F.hardtanh(x, -3, 0.1),
    ],
)
def test_the_slope_at_and_beside_a_kink_is_pytorchs(function):
    kinks = torch.tensor([-3, -1, 0, 0.1, 1, 3, 6, 9])
    beside = (kinks.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf))
    x = torch.cat([kinks, *beside]).repeat(8)
    torch.testing.assert_close(*results(lambda x: function(x * 1) * 0.3, x))


def test_a_clamp_passes_the_gradient_of_an_infinity_that_it_does_not_bound():
    x = torch.tensor([math.inf, -math.inf]).repeat(32)
    torch.testing.assert_close(*results(lambda x: (x * 1).clamp(min=0) - x.clamp(max=0), x))


def test_a_group_norm_of_single_pixels_takes_a_transposed_gradient(as_plain):
    def function(model):
        model(torch.randn(10, 8)).backward(torch.randn(8, 10).t())
        return [each.grad for each in model.parameters()]

    assert (
        "group_norm"
        in as_plain(function, nn.Sequential(nn.Linear(8, 8), nn.GroupNorm(2, 8))).operators
    )
