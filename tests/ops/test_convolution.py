import contextlib
import copy
import math

import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import assert_candidates_agree, image
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.ops import convolution, layouts
from nano_accel.system import native_library
from nano_accel.system.patching import patched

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


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


# The filter's size, stride and dilation.
WINDOWS = st.one_of(
    st.just(((3, 3), 1, 1)),
    st.tuples(
        st.sampled_from([(1, 1), (3, 3), (5, 5), (7, 7), (1, 5)]), st.integers(1, 2), st.just(1)
    ),
    st.tuples(pairs(1, 5), pairs(1, 3), pairs(1, 3)),
)
CHANNELS = st.sampled_from([1, 3, 10, 16, 24, 32, 43, 80, 144])


def reach(layer):
    return [gap * (n - 1) + 1 for n, gap in zip(layer.kernel_size, layer.dilation, strict=True)]


@contextlib.contextmanager
def kernels_on(threads):
    """Only our kernels get that many, and their workspaces start as NaN. Gives the sizes."""
    library, sizes, guards = native_library.loaded(), [], []

    def workspace(size):
        memory = torch.full((size + 4096,), 255, dtype=torch.uint8)
        sizes.append(size)
        guards.append(memory[size:])
        return memory

    with (
        patched(torch, "get_num_threads", lambda: threads),
        patched(library, "workspace", workspace),
    ):
        yield sizes
    assert all(guard.eq(255).all() for guard in guards)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=200)
@given(
    count=st.integers(1, 5),
    channels=st.tuples(CHANNELS, CHANNELS),
    sides=pairs(1, 19),
    window=WINDOWS,
    padding=pairs(0, 3) | st.sampled_from([1, "valid"]),
    margins=st.none() | st.tuples(*[st.integers(0, 2)] * 4),
    groups=st.sampled_from([1, 1, 2, 3, "depthwise"]),
    bias=st.booleans(),
    frozen=st.sampled_from([None, None, "weight", "input"]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    threads=st.sampled_from([1, 2, 3, 7]),
    precision=st.sampled_from(["float32", "float32", "bf16", "autocast"]),
)
def test_each_algorithm_is_a_convolution(
    count,
    channels,
    sides,
    window,
    padding,
    margins,
    groups,
    bias,
    frozen,
    layout,
    threads,
    precision,
):
    torch.manual_seed(0)
    (inputs, out), (size, stride, gap), autocast = channels, window, precision == "autocast"
    if groups == "depthwise":
        groups, out = inputs, inputs
    else:
        inputs, out = inputs * groups, out * groups
    layer = nn.Conv2d(inputs, out, size, dilation=gap, groups=groups, bias=bias)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layer.to(dtype, memory_format=layout).weight.requires_grad_(frozen != "weight")
    x = image(count, inputs, *map(max, sides, reach(layer)), dtype=dtype)
    operands = x.requires_grad_(frozen != "input"), layer.weight, layer.bias
    with kernels_on(threads):
        with torch.autocast("cpu", enabled=autocast):
            candidates = convolution.candidates(
                *operands, stride, padding, gap, groups, margins=margins
            )
        assert_candidates_agree(candidates, torch.bfloat16 if autocast else dtype, autocast)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=60)
@given(
    channels=st.tuples(CHANNELS, CHANNELS),
    sides=pairs(3, 9),
    window=WINDOWS,
    padding=pairs(0, 1),
    extra=st.booleans(),
    bias=st.booleans(),
    threads=st.sampled_from([1, 2, 7]),
)
def test_a_transposed_convolution_is_pytorchs(
    channels, sides, window, padding, extra, bias, threads
):
    torch.manual_seed(0)
    size, stride, gap = window
    layer = nn.ConvTranspose2d(*channels, size, stride, padding, bias=bias, dilation=gap)
    options = stride, padding, [(step - 1) * extra for step in layer.stride], 1, gap
    x = image(2, channels[0], *sides)
    candidates = convolution.transposed_candidates(x, layer.weight, layer.bias, *options)
    with kernels_on(threads):
        assert_candidates_agree(candidates, torch.float32)
    assert_second_derivatives_agree(candidates)


def assert_second_derivatives_agree(candidates):
    found, leaves = [], candidates.operands[:2]
    for implementation in candidates.implementations.values():
        loss = implementation(*candidates.operands).square().mean()
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        found.append([*grads, *torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)])
    for ours, theirs in zip(found[1], found[0], strict=True):
        assert_close(ours, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=40)
@given(window=WINDOWS, margins=st.tuples(*[st.integers(0, 3)] * 4), groups=st.sampled_from([1, 16]))
def test_margins_can_be_differentiated_twice(window, margins, groups):
    torch.manual_seed(0)
    size, stride, gap = window
    operands = image(2, 16, 13, 14), torch.randn(16, 16 // groups, *size).requires_grad_(), None
    candidates = convolution.candidates(*operands, stride, 1, gap, groups, margins=margins)
    assert_second_derivatives_agree(candidates)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("gap", [1, 4])
def test_a_sequence_is_an_image_of_one_row(gap, groups):
    torch.manual_seed(0)
    layer = nn.Conv1d(64, 64, 5, padding=2 * gap, dilation=gap, groups=groups)
    x = torch.randn(3, 50, 64).transpose(1, 2)
    operands = x.unsqueeze(2), layer.weight.unsqueeze(2), layer.bias
    candidates = convolution.candidates(*operands, 1, (0, 2 * gap), (1, gap), groups)
    for implementation in candidates.implementations.values():
        output = implementation(*operands).squeeze(2)
        assert output.transpose(1, 2).is_contiguous()
        assert_close(output, layer(x), atol=2e-5, rtol=0)


def results(implementation, operands, grad):
    output = implementation(*operands)
    return output, *torch.autograd.grad(output, operands[:2], grad.to(output.dtype))


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=80)
@given(
    taps=st.sampled_from([3, 5, 7]),
    gap=st.integers(1, 5),
    length=st.integers(70, 130),
    margins=st.tuples(st.integers(0, 30), st.integers(0, 3)),
    kept=st.sampled_from([0.01, 0.2, 1]),
    by_pixel=st.booleans(),
    special=st.sampled_from([None, None, None, math.nan, math.inf]),
    threads=st.sampled_from([1, 2, 9]),
)
def test_winograd_along_a_row_keeps_zeros_and_nans(
    taps, gap, length, margins, kept, by_pixel, special, threads
):
    def sparse(images, channels, *sides):
        chosen = torch.rand(images, 1 if by_pixel else channels, *sides) < kept
        return layouts.as_image((torch.rand(images, channels, *sides) + 0.1) * chosen)

    torch.manual_seed(0)
    x, weight = sparse(2, 64, 1, length), torch.randn(80, 64, 1, taps)
    x[1, 7, 0, 35] = special or 1
    operands = x.requires_grad_(), weight.requires_grad_(), None
    candidates = convolution.candidates(*operands, dilation=gap, margins=(*margins, 0, 0))
    plain, winograd = (candidates.implementations[name] for name in ("PyTorch", "Winograd"))
    grad = sparse(*plain(*operands).shape)
    with kernels_on(threads):
        found = results(winograd, operands, grad)
    for ours, theirs in zip(found, results(plain, operands, grad), strict=True):
        assert not ours[theirs == 0].any()
        limit = 1e-5 * theirs.nan_to_num(0, 0, 0).abs().max().item()
        assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((8, 32, 1, 196), (32, 32, 1, 3), {"padding": (0, 1)}),
        ((8, 64, 1, 196), (64, 64, 1, 5), {"padding": (0, 8), "dilation": 4}),
        ((8, 64, 1, 196), (64, 64, 1, 7), {}),
        ((4, 256, 4, 4), (256, 256, 3, 3), {"padding": 1}),
        ((4, 1024, 7, 7), (128, 1024, 1, 1), {}),
        ((4, 24, 80, 80), (40, 24, 1, 1), {}),
        ((4, 32, 16, 16), (3, 32, 3, 3), {"padding": 1}),
        ((4, 48, 28, 28), (48, 1, 7, 7), {"padding": 3, "groups": 48}),
        ((4, 64, 8, 8), (64, 32, 4, 4), {"stride": 2, "padding": 1, "output_padding": 0}),
    ],
    ids=str,
)
def test_it_rounds_at_most_4_times_as_much_as_pytorch(x, weight, options):
    torch.manual_seed(0)
    is_transposed = "output_padding" in options
    find = convolution.transposed_candidates if is_transposed else convolution.candidates
    operands = image(*x) + 0.5, (torch.rand(weight) - 0.5).requires_grad_(), None
    plain, ours = find(*operands, **options).implementations.values()
    grad = torch.randn_like(plain(*operands)) + 0.1
    exact = results(plain, (operands[0].double(), operands[1].double(), None), grad)
    # Plain training is in NCHW, and NHWC may take another backend.
    function = F.conv_transpose2d if is_transposed else F.conv2d
    theirs = results(lambda x, *rest: function(x.contiguous(), *rest, **options), operands, grad)
    for a, b, truth in zip(results(ours, operands, grad), theirs, exact, strict=True):
        assert (a - truth).norm() <= 4 * (b - truth).norm()


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize(
    ("x", "weight", "stride", "most_megabytes"),
    [
        ((2, 512, 4, 4), (512, 512, 3, 3), 1, 48),
        ((3, 32, 20, 20), (32, 32, 3, 3), 1, 40),
        ((2, 512, 7, 7), (512, 512, 3, 3), 2, 48),
        ((2, 1024, 7, 7), (2048, 1024, 1, 1), 2, 48),
        ((1, 3, 224, 224), (64, 3, 7, 7), 2, 16),
        ((1, 96, 112, 112), (96, 1, 3, 3), 2, 1),
    ],
    ids=str,
)
def test_64_threads_agree_and_need_little_memory(x, weight, stride, most_megabytes):
    """A weight gradient or an image for each thread would take 300 MB or more."""
    torch.manual_seed(0)
    operands = image(*x), torch.randn(weight).requires_grad_(), None
    with kernels_on(64) as sizes, forcing.native_calls() as seen:
        candidates = convolution.candidates(*operands, stride, weight[2] // 2, 1, x[1] // weight[1])
        assert_candidates_agree(candidates, torch.float32)
    assert max(sizes) <= most_megabytes << 20
    assert len({name.split("_")[0] for name in seen - {"are_finite"}}) == 1  # none has given up


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("kept", [0.003, 1])
def test_winograd_sums_a_large_filters_gradient_over_chunks(kept):
    torch.manual_seed(0)
    x, weight = image(9, 272, 18, 17), torch.randn(144, 272, 3, 3).requires_grad_()
    x.data.mul_(torch.rand(x.shape) < kept)[:, ::5] = 0
    candidates = convolution.candidates(x, weight, None, 1, 1)
    assert_candidates_agree(candidates, torch.float32)
    output = candidates.implementations["Winograd"](x, weight, None)
    assert not torch.autograd.grad(output, weight, torch.randn_like(output))[0][:, ::5].any()


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 32), (2, 32)])
def test_a_weight_that_is_not_finite_reaches_the_borders_as_in_pytorch(value, stride, groups):
    torch.manual_seed(0)
    weight = torch.randn(32, 32 // groups, 3, 3)
    weight[5, 0, 0, 0] = value
    operands = image(2, 32, 9, 9), weight.requires_grad_(), None
    plain, ours = convolution.candidates(*operands, stride, 1, 1, groups).implementations.values()
    grad = torch.randn_like(plain(*operands))
    assert_close(
        results(ours, operands, grad),
        results(plain, operands, grad),
        atol=1e-4,
        rtol=0,
        equal_nan=True,
    )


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
    [{"kernel_size": 2, "padding": "same"}, {"kernel_size": 9}],
    ids=str,
)
def test_other_convolutions_are_left_to_pytorch(options):
    options = dict(options)
    layer = nn.Conv2d(32, 32, options.pop("kernel_size", 3), **options)
    assert convolution.candidates(image(2, 32, 8, 8), layer.weight, None, **options) is None
