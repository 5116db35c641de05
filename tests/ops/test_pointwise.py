"""Fused programs, attention and cross-entropy against PyTorch, at awkward sizes."""

import math

import forcing
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import Layer
from threads import using
from torch.testing import assert_close

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")
THREADS = st.sampled_from([1, 2, 3, 64])


def assert_as_plain(function, operands, threads, operator, tolerance=2e-5):
    def run(layer):
        torch.manual_seed(1)
        output = layer(*operands)
        learning = [each for each in operands if each.requires_grad]
        return output, *torch.autograd.grad(output, learning, torch.randn(output.shape))

    expected, fast = run(Layer(function)), accelerate(run, disable="allocator")
    with forcing.forced("first"), using(threads):
        found = fast(Layer(function))
    assert operator in fast.report.operators
    for ours, theirs in zip(found, expected, strict=True):
        limit = tolerance * max(1, theirs.nan_to_num(0, 0, 0).abs().max().item())
        assert_close(ours, theirs, atol=limit, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        *(F.relu, F.relu6, F.leaky_relu, F.silu, F.hardswish, F.hardsigmoid, torch.abs),
        *(torch.tanh, torch.sigmoid, torch.erf, torch.exp, torch.sqrt, torch.rsqrt, torch.square),
        *(torch.reciprocal, lambda x: x.clamp(-1, 2), lambda x: x**3, lambda x: 1 - x / 3),
    ],
)
def test_each_function_is_pytorchs_over_the_whole_range(function):
    sizes = torch.tensor(
        [1e-20, 1e-6, 0.01, 0.3, 0.89, 0.91, 1.5, 2.5, 4, 7, 30, 85, 89, 200, 1e10]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan, math.inf, -math.inf])]).requires_grad_()
    fast = accelerate(lambda layer: layer(x))
    with forcing.forced("first"):
        found = fast(Layer(lambda x: function(x + 0.0) * 0.5))
    expected = function(x) * 0.5
    assert_close(found, expected, atol=1e-37, rtol=2e-6, equal_nan=True)
    grads = [torch.autograd.grad(y, x, torch.ones_like(y))[0][1:15] for y in (found, expected)]
    assert_close(*grads, atol=2e-7, rtol=1e-5, equal_nan=True)


@settings(max_examples=40)
@given(data=st.data(), threads=THREADS, by_rows=st.booleans())
def test_operands_may_be_broadcast_and_lie_in_any_order(data, threads, by_rows):
    sizes = st.sampled_from([1, 2, 3, 17]), st.sampled_from([1, 5, 16, 70, 300, 1100])
    shape = [*data.draw(st.lists(sizes[0], max_size=3)), data.draw(sizes[1])]

    def operand(is_whole):
        own = [n if is_whole or data.draw(st.booleans()) else 1 for n in shape]
        order = data.draw(st.permutations(range(len(own))))
        x = torch.randn([own[dim] for dim in order])
        return x.permute([order.index(dim) for dim in range(len(own))]).requires_grad_()

    def function(x, scale, shift):
        y = (x * scale).tanh() + shift
        return y - y.softmax(-1) * y.mean(-1, keepdim=True) if by_rows else y * y

    torch.manual_seed(0)
    assert_as_plain(
        function, [operand(True), operand(False), operand(False)], threads, "pointwise", 1e-4
    )


@settings(max_examples=40)
@given(
    lengths=st.tuples(st.sampled_from([1, 7, 50, 101]), st.sampled_from([1, 9, 64, 130])),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 3)]),
    width=st.sampled_from([5, 16, 40]),
    mask=st.sampled_from([None, "causal", "flags", "left", "learned"]),
    dropout=st.sampled_from([0.0, 0.2]),
    threads=THREADS,
)
def test_attention_takes_masks_biases_dropout_and_groups(
    lengths, heads, width, mask, dropout, threads
):
    torch.manual_seed(0)
    shapes = [(2, heads[0], lengths[0], width), *[(2, heads[1], lengths[1], width)] * 2]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    masks = {
        "flags": torch.rand(2, 1, *lengths) < 0.3,
        "left": (torch.arange(lengths[1]) >= lengths[1] // 2)[None],
        "learned": torch.randn(heads[0], *lengths, requires_grad=True),
    }

    def attend(query, key, value, given=None):
        options = {"is_causal": mask == "causal", "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, given, dropout, **options)

    assert_as_plain(
        attend, operands + [masks[mask]] if mask in masks else operands, threads, "attention"
    )


@settings(max_examples=30)
@given(
    shape=st.tuples(st.sampled_from([1, 70]), st.sampled_from([2, 33, 1500])),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.2]),
    ignored=st.sampled_from([0.0, 0.5, 1.0]),
    special=st.sampled_from([0.0, 0.0, 80.0, math.nan]),
    threads=THREADS,
)
def test_cross_entropy_is_pytorchs(shape, reduction, smoothing, ignored, special, threads):
    torch.manual_seed(0)
    logits, labels = torch.randn(shape) * 3, torch.randint(shape[1], shape[:1])
    logits[0, 1] += special
    labels[torch.rand(shape[0]) < ignored] = -100

    def loss(logits):
        return F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=smoothing)

    if not (ignored == 1 and smoothing and reduction == "mean"):  # PyTorch's gradient is NaN there
        assert_as_plain(loss, [logits.requires_grad_()], threads, "cross_entropy")
