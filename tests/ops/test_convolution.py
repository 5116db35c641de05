import copy

import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=200)
@given(
    data=st.data(),
    channels=st.tuples(st.sampled_from([1, 3, 16, 32]), st.sampled_from([5, 16, 32])),
    window=st.just((3, 1)) | st.tuples(st.integers(1, 4), st.integers(1, 2)),
    padding=st.integers(0, 2),
    depthwise=st.booleans(),
    bias=st.booleans(),
)
def test_it_behaves_as_pytorchs(data, channels, window, padding, depthwise, bias):
    (inputs, out), (size, stride) = channels, window
    groups, out = (inputs, inputs) if depthwise else (1, out)
    count, *sides = (data.draw(st.integers(least, 9)) for least in (2, 5, 5))
    shapes = [(count, inputs, *sides), (out, inputs // groups, size, size), (out,)][: 2 + bias]
    case = data.draw(operators.cases(shapes, special=(0,), through_data=(1,)))
    if case.layouts[0] == "nhwc":  # a model that the user has converted
        case.layouts = ("nhwc",) * 3

    def convolve(x, weight, bias=None):
        return F.conv2d(x, weight, bias, stride, padding, 1, groups)

    operators.assert_as_pytorch(convolve, case)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.sampled_from([2, 64]), st.sampled_from([16, 96]), *[st.integers(4, 13)] * 2),
    kept=st.sampled_from([0.002, 0.02, 0.2]),
    by_pixel=st.booleans(),
    masked=st.booleans(),
    padding=st.integers(0, 2),
    turn=st.sampled_from(["first", "second"]),
)
def test_what_is_exactly_zero_in_plain_stays_zero(shape, kept, by_pixel, masked, padding, turn):
    def sparse(shape):
        chosen = torch.rand(shape[0], 1 if by_pixel else shape[1], *shape[2:]) < kept
        return (torch.rand(shape) + 0.1) * chosen

    def step(layer, x):
        output = layer(x)
        return output, *torch.autograd.grad(output, (x, layer.weight), sparse(output.shape))

    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(shape[1], 32, 3, padding=padding, bias=False), sparse(shape)
    layer.weight.data[..., 2:, :] *= not masked  # as in PixelCNN
    found = []
    for function in (step, accelerate(step)):
        torch.manual_seed(1)
        with forcing.forced(turn):
            found.append(function(layer, x.requires_grad_()))
    for theirs, ours in zip(*found, strict=True):
        assert not ours[theirs == 0].any()
        torch.testing.assert_close(ours, theirs, atol=1e-5 * theirs.abs().max().item(), rtol=0)


def test_adam_does_not_step_the_filters_of_dead_channels():
    def step(model, x):
        (model(x) - 5).square().mean().backward()
        torch.optim.Adam(model.parameters(), 0.01).step()

    torch.manual_seed(0)
    layers = nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()
    plain, x = nn.Sequential(*layers, nn.Conv2d(64, 4, 1)), torch.rand(8, 1, 16, 16)
    ours = copy.deepcopy(plain)
    step(plain, x)
    with forcing.forced("first"), forcing.native_calls() as seen:
        accelerate(step)(ours, x)
    dead = plain[2].weight.grad == 0
    assert "winograd_forward" in seen
    assert dead.sum() > 1000
    assert torch.equal(ours[2].weight[dead], plain[2].weight[dead])


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"padding": -1}, {"groups": 3}, {"padding": "full"}, {"groups": 0}]
)
def test_bad_options_get_pytorchs_error(options):
    operands = torch.ones(2, 16, 8, 8), torch.ones(16, 16, 3, 3)
    operators.assert_same_error(lambda *operands: F.conv2d(*operands, **options), *operands)


@pytest.mark.parametrize("x", [torch.ones(2, 32, 8, 8), torch.ones(2, 16, 2, 2), torch.ones(16, 8)])
def test_a_bad_input_gets_pytorchs_error(x):
    operators.assert_same_error(F.conv2d, x, torch.ones(16, 16, 3, 3))
