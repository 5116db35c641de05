import copy

import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from operators import DTYPES, assert_candidates_agree, image
from threads import using
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.ops import convolution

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


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=150)
@given(
    count=st.integers(1, 9),
    channels=st.tuples(st.sampled_from([1, 3, 16, 32, 80]), st.sampled_from([16, 32, 48])),
    sides=st.tuples(st.integers(5, 19), st.integers(5, 19)),
    window=st.just((3, 1)) | st.tuples(st.integers(1, 5), st.integers(1, 3)),
    padding=st.sampled_from([0, 1, 2, 3, "valid"]),
    depthwise=st.booleans(),
    bias=st.booleans(),
    frozen=st.sampled_from([None, None, "weight", "input"]),
    threads=st.integers(1, 3),
    dtype=DTYPES,
    autocast=st.booleans(),
)
def test_each_algorithm_is_a_convolution(
    count, channels, sides, window, padding, depthwise, bias, frozen, threads, dtype, autocast
):
    torch.manual_seed(0)
    (inputs, out), (size, stride), depthwise = channels, window, depthwise and channels[0] >= 16
    groups = inputs if depthwise else 1
    layer = nn.Conv2d(inputs, inputs if depthwise else out, size, groups=groups, bias=bias)
    layer.to(torch.float32 if autocast else dtype).weight.requires_grad_(frozen != "weight")
    x = image(count, inputs, *sides, dtype=dtype).requires_grad_(frozen != "input")
    margin = 0 if padding == "valid" else padding
    assume(max(sides) + 2 * margin >= size + stride)  # a result of one pixel is left to PyTorch
    with using(threads):
        with torch.autocast("cpu", enabled=autocast):
            candidates = convolution.candidates(
                x, layer.weight, layer.bias, stride, padding, 1, groups
            )
        assert_candidates_agree(candidates, torch.bfloat16 if autocast else dtype, autocast)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("size", [1, 3, 5])
def test_same_padding_keeps_the_size(size):
    layer = nn.Conv2d(16, 16, size, padding="same")
    x = image(2, 16, 6, 7)
    candidates = convolution.candidates(x, layer.weight, layer.bias, 1, "same")
    for implementation in candidates.implementations.values():
        assert_close(implementation(*candidates.operands), layer(x))


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (1, 2)},
        {"dilation": 2},
        {"groups": 2},
        {"padding": (0, 1)},
        {"kernel_size": (1, 3)},
        {"kernel_size": 2, "padding": "same"},
        {"kernel_size": 9},
        {"kernel_size": 8},
        {"stride": 6, "groups": 32},
    ],
    ids=str,
)
def test_other_convolutions_are_left_to_pytorch(options):
    options = dict(options)
    layer = nn.Conv2d(32, 32, options.pop("kernel_size", 3), **options)
    assert convolution.candidates(image(2, 32, 8, 8), layer.weight, None, **options) is None
