"""Each kernel gives PyTorch's values, gradients and layout."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from threads import using
from torch import nn
from torch.testing import assert_close

from nano_accel import NanoAccelWarning, accelerate, native_library
from nano_accel.kernels import (
    attention,
    convolution,
    dropout,
    gelu,
    linear,
    normalisation,
    pooling,
)

pytestmark = pytest.mark.usefixtures("every_pass_applies")
needs_library = pytest.mark.skipif(not native_library.loaded(), reason="no native library")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
ERRORS = {torch.float32: 2e-5, torch.bfloat16: 4e-2}


def image(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last).requires_grad_()


def assert_ways_agree(offer, dtype, autocast=False):
    found = []
    for way in offer.ways.values():
        with torch.autocast("cpu", enabled=autocast):
            output = way(*offer.operands)
        torch.manual_seed(2)
        leaves = [x for x in offer.operands if x is not None and x.requires_grad]
        seed = torch.randn(output.shape).to(dtype)
        found.append([output, *torch.autograd.grad(output, leaves, seed)])
    assert len(found) > 1
    for each in found[1:]:
        for ours, theirs in zip(each, found[0], strict=True):
            limit = ERRORS[dtype] * max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
            assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)
        assert each[0].stride()[1:] == found[0][0].stride()[1:]


@needs_library
@settings(max_examples=80)
@given(
    sizes=st.tuples(*[st.integers(2, 70) | st.integers(250, 1100)] * 3),
    bias=st.booleans(),
    threads=st.integers(1, 6),
    dtypes=st.tuples(DTYPES, DTYPES),
    autocast=st.booleans(),
)
def test_each_product_is_a_linear_layer(sizes, bias, threads, dtypes, autocast):
    torch.manual_seed(0)
    layer = nn.Linear(*sizes[1:], bias).to(dtypes[0])
    x = torch.randn(sizes[:2], dtype=dtypes[autocast], requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        offer = linear.offer(x, layer.weight, layer.bias)
    with using(1):
        alone = offer.ways["panels"](*offer.operands)
    with using(threads):
        assert_ways_agree(offer, alone.dtype, autocast)
        assert torch.equal(offer.ways["panels"](*offer.operands), alone)


@needs_library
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
def test_each_method_is_a_convolution(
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
            offer = convolution.offer(x, layer.weight, layer.bias, stride, padding, 1, groups)
        assert_ways_agree(offer, torch.bfloat16 if autocast else dtype, autocast)


@needs_library
@pytest.mark.parametrize("size", [1, 3, 5])
def test_same_padding_keeps_the_size(size):
    layer = nn.Conv2d(16, 16, size, padding="same")
    x = image(2, 16, 6, 7)
    offer = convolution.offer(x, layer.weight, layer.bias, 1, "same")
    for way in offer.ways.values():
        assert_close(way(*offer.operands), layer(x))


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
    assert convolution.offer(image(2, 32, 8, 8), layer.weight, None, **options) is None


@needs_library
@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(2, 9), st.sampled_from([16, 48]), *[st.integers(2, 12)] * 2),
    affine=st.booleans(),
    running=st.booleans(),
    threads=st.integers(1, 3),
    dtype=DTYPES,
)
def test_our_batch_norm_is_batch_norm(shape, affine, running, threads, dtype):
    torch.manual_seed(0)
    learned = [torch.randn(shape[1], requires_grad=True) if affine else None for _ in range(2)]
    kept = [torch.rand(shape[1]) if running else None for _ in range(2)]
    x, own = image(*shape, dtype=dtype), copy.deepcopy(kept)
    offer = normalisation.batch_norm_offer(x, *own, *learned, True, 0.3)
    plain = {"PyTorch": lambda *_: F.batch_norm(x, *kept, *learned, True, 0.3)}
    with using(threads):
        assert_ways_agree(offer._replace(ways=plain | offer.ways), dtype)
    assert_close(own, kept)


@needs_library
def test_a_large_mean_does_not_swallow_the_variance():
    x = image(64, 16, 20, 20).detach() + 3000
    exact = torch.var_mean(x.double(), (0, 2, 3), correction=0)[::-1]
    assert_close(normalisation.statistics(x), torch.stack(exact).float(), rtol=1e-5, atol=0)


@needs_library
def test_under_the_users_autocast_weights_may_change_before_backward(both):
    def function(model, x):
        with torch.autocast("cpu"):
            loss = model(x).float().square().mean()
        with torch.no_grad():
            model.weight.zero_()
        return torch.autograd.grad(loss, x)

    x = torch.randn(8, 8, requires_grad=True)
    assert_close(*both(function, nn.Linear(8, 8), x), atol=2e-3, rtol=0)


@needs_library
@settings(max_examples=80)
@given(
    sides=st.tuples(st.integers(5, 12), st.integers(5, 12)),
    size=st.integers(2, 5),
    stride=st.none() | st.integers(1, 6),
    padding=st.integers(0, 2),
    special=st.sampled_from([0.0, -torch.inf, torch.inf, torch.nan]),
    dtype=DTYPES,
)
def test_pooling_breaks_ties_as_pytorch_does(sides, size, stride, padding, special, dtype):
    torch.manual_seed(0)
    x = image(3, 32, *sides, dtype=dtype)
    x.data.masked_fill_(x < 0.3, special)
    assert_ways_agree(pooling.offer(x, size, stride, min(padding, size // 2)), dtype)


@settings(max_examples=60)
@given(
    lengths=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    width=st.sampled_from([14, 16, 48]),
    mask=st.sampled_from([None, "causal", "flags", "added"]),
    scale=st.none() | st.just(0.3),
    heads_last=st.booleans(),
    dtype=DTYPES,
)
def test_each_form_of_attention_is_attention(lengths, width, mask, scale, heads_last, dtype):
    torch.manual_seed(0)

    def heads(length):
        rows = torch.randn(2, length, 3, width, dtype=dtype).transpose(1, 2)
        return (rows if heads_last else rows.contiguous()).requires_grad_()

    flags = torch.rand(2, 1, *lengths) < 0.6
    flags[0, 0, 0] = False  # a row that may look at nothing
    given = {"flags": flags, "added": torch.randn(lengths, dtype=dtype)}.get(mask)
    query, key, value = map(heads, (*lengths, lengths[1]))
    assert_ways_agree(
        attention.offer(query, key, value, given, is_causal=mask == "causal", scale=scale), dtype
    )


@needs_library
@pytest.mark.parametrize("dtype", ERRORS)
def test_gelu_is_gelu_in_either_layout(dtype):
    for x in (image(2, 16, 3, 5, dtype=dtype), torch.randn(7, 16, dtype=dtype, requires_grad=True)):
        x.data.as_strided([4], [1]).copy_(torch.tensor([0, torch.nan, -30, 30]))
        assert_ways_agree(gelu.offer(x), dtype)


@needs_library
def test_gelu_is_as_exact_as_float32():
    x = torch.linspace(-20, 20, 1 << 16, requires_grad=True)
    ours, exact = gelu.offer(x).ways["ours"](x), F.gelu(x.double())
    assert_close(ours, exact.float(), atol=5e-7, rtol=3e-7)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, exact)), atol=5e-7, rtol=0)


@needs_library
@settings(max_examples=60)
@given(
    drawn=st.integers(0, 700),
    count=st.integers(1, 2000),
    p=st.floats(0.001, 0.999),
    order=st.permutations(range(3)),
    step=st.integers(1, 2),
    dtype=DTYPES,
)
def test_dropout_draws_the_plain_mask_and_leaves_the_plain_state(
    drawn, count, p, order, step, dtype
):
    x, found = torch.randn(count, 2, 3, dtype=dtype).permute(order)[::step], []
    for way in (F.dropout, dropout.dropped):
        torch.manual_seed(count)
        torch.rand(drawn)
        output = way(x, p)
        found.append((output, output.stride(), torch.get_rng_state()))
    assert_close(*found, atol=0, rtol=0)


@needs_library
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_coins_fall_in_the_plain_order_in_any_layout(order):
    found = []
    for way in (torch.Tensor.bernoulli_, dropout.bernoulli_):
        torch.manual_seed(0)
        found.append(way(torch.empty_permuted((5, 6, 7), order), 0.3))
    assert torch.equal(*found)


def test_images_of_one_pixel_keep_the_plain_strides(both):
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Upsample(2))
    found = both(lambda m, x: m(x).stride(), model, torch.randn(4, 16, 1, 1), channels_last=False)
    assert found[0] == found[1]


def gradients(model, x):
    output = model(x)
    output.square().mean().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def test_an_encoder_with_dropout_draws_the_plain_masks(both, monkeypatch):
    seen, products = [], attention._as_math
    monkeypatch.setattr(attention, "_as_math", lambda *a: seen.append(1) or products(*a))
    model, linear = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), F.linear
    assert_close(*both(gradients, model, torch.randn(3, 5, 16)), atol=1e-5, rtol=1e-4)
    assert seen
    assert F.linear is linear


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 16, 3), nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.MaxPool2d(2)]
    layers += [nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 4))


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(model(dual)).tangent


@needs_library
@pytest.mark.parametrize("function", [gradients, penalty, jacobian, tangent])
def test_every_way_of_differentiating_works(both, function, monkeypatch):
    seen, call = set(), native_library.call
    monkeypatch.setattr(native_library, "call", lambda *a: seen.add(a[0]) or call(*a))
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    assert_close(*both(function, network(), x, channels_last=True), atol=1e-5, rtol=1e-4)
    ours = {"winograd", "max_pool", "norm", "im2col", "depthwise", "direct"}
    forwards = {name.removesuffix("_forward") for name in seen if name.endswith("_forward")}
    assert (forwards, "gelu" in seen) == ((set(), False) if function is tangent else (ours, True))


def test_without_the_library_pytorchs_kernels_run_and_the_report_says_so(both, monkeypatch):
    monkeypatch.setattr(native_library, "_load", lambda: "it was not built")
    monkeypatch.setattr(native_library, "_has_warned", False)
    fast = accelerate(gradients, channels_last=True)
    with pytest.warns(
        NanoAccelWarning, match="it was not built.*twice as long.*\nInstall"
    ) as caught:
        fast(network(), torch.randn(2, 2, 8, 8))
        assert_close(*both(gradients, network(), torch.randn(2, 2, 8, 8), channels_last=True))
    assert [each.filename for each in caught] == [__file__]
    for name in ("convolution", "pooling", "batch_norm", "group_norm", "gelu", "dropout", "lstm"):
        assert fast.report.skipped[name] == "the native library is missing (it was not built)"
    assert not re.search(r"\bours?\b", " ".join(fast.report.applied.values()))
