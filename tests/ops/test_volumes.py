import copy
import math

import forcing
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import assert_candidates_agree
from test_convolution import kernels_on
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.ops import layouts, volumes
from nano_accel.system.patching import patched

pytestmark = pytest.mark.usefixtures("kernels")


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@settings(max_examples=120)
@given(
    count=st.integers(1, 3),
    channels=st.tuples(*[st.sampled_from([1, 2, 16, 21, 32])] * 2),
    sides=triples(1, 8),
    window=st.just(((3, 3, 3), (1, 1, 1), (1, 1, 1)))
    | st.tuples(triples(1, 4), triples(1, 3), triples(1, 2)),
    padding=triples(0, 2),
    is_transposed=st.booleans(),
    bias=st.booleans(),
    frozen=st.sampled_from([None, None, 0, 1]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last_3d]),
    threads=st.sampled_from([1, 2, 7]),
    floats=st.sampled_from([1, 5000, 1 << 20]),
)
def test_each_algorithm_is_a_3d_convolution(
    count, channels, sides, window, padding, is_transposed, bias, frozen, layout, threads, floats
):
    torch.manual_seed(0)
    taps, stride, gaps = window
    options = {"stride": stride, "padding": padding, "dilation": gaps, "groups": 1}
    options |= {"output_padding": tuple(n - 1 for n in stride)} if is_transposed else {}
    layer = (nn.ConvTranspose3d if is_transposed else nn.Conv3d)(*channels, taps, bias=bias)
    least = [5] * 3 if is_transposed else (n * gap for n, gap in zip(taps, gaps, strict=True))
    x = layouts.as_image(torch.randn(count, channels[0], *map(max, sides, least)))
    operands = x.requires_grad_(), layer.to(memory_format=layout).weight, layer.bias
    if frozen is not None:
        operands[frozen].requires_grad_(False)

    def in_float64(*operands):
        plain = F.conv_transpose3d if is_transposed else F.conv3d
        y = plain(*(x if x is None else x.double() for x in operands), **options)
        return layouts.new_image(operands[0], *y.shape).copy_(y)

    with (
        kernels_on(threads),
        patched(volumes, "_MOST_FLOATS", floats),
        patched(volumes, "_ENOUGH_PIXELS", 1),
    ):
        candidates = volumes.candidates(*operands, **options)
        implementations = candidates.implementations | {"PyTorch": in_float64}
        assert_candidates_agree(candidates._replace(implementations=implementations), torch.float32)
        assert candidates.timed().implementations.keys() >= implementations.keys()


def _block(inputs, out, norm, activation, **options):
    return nn.Sequential(nn.Conv3d(inputs, out, 3, **{"padding": 1} | options), norm, activation)


class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = _block(1, 16, nn.InstanceNorm3d(16), nn.PReLU(), padding="same")
        self.down = nn.Sequential(
            _block(16, 32, nn.InstanceNorm3d(32, affine=True), nn.PReLU(32), stride=2),
            _block(32, 32, nn.BatchNorm3d(32), nn.LeakyReLU(0.1, inplace=True), bias=False),
            nn.ConvTranspose3d(32, 16, 2, 2),
        )
        self.last = nn.Sequential(nn.MaxPool3d(2), nn.GroupNorm(4, 32), nn.Conv3d(32, 2, 1))

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.down(x)], 1))


def gradients(model, x, twice=False):
    loss = model(x).square().mean()
    if twice:
        loss = torch.autograd.grad(loss, model.first[0].weight, create_graph=True)[0].square().sum()
    loss.backward()
    return loss.detach(), [each.grad for each in model.parameters()], [*model.buffers()]


@pytest.mark.parametrize("twice", [False, True])
def test_a_network_of_volumes_is_one_graph_in_our_kernels(twice):
    torch.manual_seed(0)
    model, x, fast = SmallUNet(), torch.randn(2, 1, 6, 8, 10), accelerate(gradients)
    with forcing.forced("first"), forcing.native_calls() as seen:
        found = fast(copy.deepcopy(model), x, twice)
    assert_close(found, gradients(model, x, twice), atol=2e-5, rtol=1e-3)
    assert seen >= {"unfold_slices", "fold_slices", "winograd_forward", "norm_forward"}
    assert not (fast.report.cuts or fast.report.failed)


def test_a_weight_that_is_not_finite_does_not_meet_the_padding_along_the_depth():
    layer, x = nn.Conv3d(16, 16, 3, padding=(1, 0, 0)), torch.randn(2, 16, 4, 30, 30)
    layer.weight.data[0, 0, 0, 0, 0] = math.inf
    with forcing.forced("first"):
        found = accelerate(lambda layer, x: layer(x))(layer, x)
    assert torch.equal(found.isfinite(), layer(x).isfinite())


@pytest.mark.parametrize("precision", [32, "auto", "bf16"])
def test_it_is_tuned_on_a_slab(precision):
    torch.manual_seed(0)
    model, x = SmallUNet(), torch.randn(2, 1, 24, 32, 32)
    fast = accelerate(gradients, precision=precision)
    loss, *_ = fast(copy.deepcopy(model), x)
    assert_close(
        loss.float(), gradients(model, x)[0], atol=0, rtol=1e-5 if precision == 32 else 0.03
    )
    assert any("planes" in key for key in fast.report.tuned)
    assert not fast.report.failed


def test_workers_share_a_network_of_volumes():
    torch.manual_seed(0)
    model, x = SmallUNet(), torch.randn(5, 1, 6, 8, 10)
    fast = accelerate(gradients, num_processes=2, disable=["tuning"])
    with forcing.forced("first", workers=2):
        found = fast(copy.deepcopy(model), x)
    assert_close(found, gradients(model, x), atol=2e-5, rtol=1e-3)
    assert fast.report.num_processes == 2 and not fast.report.failed


BETWEEN = {
    "average": lambda x: F.avg_pool3d(x, 3, 2, 1),
    "excite": lambda x: x * F.adaptive_avg_pool3d(x, 1).sigmoid(),
    "reflect": lambda x: F.pad(x, (1, 2, 1, 0, 2, 1), "reflect"),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
    "dropout": lambda x: F.dropout(x, 0.3),
    "residual": lambda x: F.leaky_relu(F.instance_norm(x) + x, 0.2, inplace=True),
    "view": lambda x: x.view(2, 16, -1).softmax(-1).view(x.shape),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "depthwise": lambda x: F.conv3d(x, torch.ones(16, 1, 3, 3, 3) / 27, padding=1, groups=16),
}


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Conv3d(3, 16, 3), nn.Conv3d(16, 5, 1), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize("name", BETWEEN)
def test_a_function_between_them_does_not_mind_the_layout(name):
    torch.manual_seed(0)
    model, x, found = Between(BETWEEN[name]), torch.randn(2, 3, 10, 7, 8), []
    for function in (accelerate(gradients), gradients):
        torch.manual_seed(1)
        with forcing.forced("first"):
            found.append(function(copy.deepcopy(model), x))
    assert_close(*found, atol=2e-5, rtol=1e-3)
