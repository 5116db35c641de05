import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import using
from torch import nn
from torch.testing import assert_close

from nano_accel.autotune import timer
from nano_accel.hooks import seats
from nano_accel.ops import csr, linear
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library
from nano_accel.system.patching import patched

pytestmark = pytest.mark.usefixtures("kernels")


def pruning(function, operator, offer, *options):
    """`function`, on a weight of which it keeps a quarter, and with CSR on offer."""

    def layer(x, weight, bias):
        weight.data.masked_fill_(torch.rand(weight.shape) > 0.25, 0)
        if hooks := seats.local.seat.hooks:
            hooks.calls.refinements[operator] = lambda *given: offer(*given, csr.Pruning(0.3))
        return function(x, weight, bias, *options)

    return layer


def assert_as_pytorch(layer, case):
    with patched(forcing, "TURNS", {turn: ("CSR", *own) for turn, own in forcing.TURNS.items()}):
        operators.assert_as_pytorch(layer, case)


@settings(max_examples=40)
@given(st.data(), st.sampled_from([(9,), (3, 5), (2, 3, 4)]))
def test_a_linear_layer_is_pytorchs(data, batch):
    shapes = [(*batch, 20), (11, 20), (11,)]
    case = data.draw(operators.cases(shapes, special=(0, 1, -1), through_data=(0, 1)))
    assert_as_pytorch(pruning(F.linear, "matmul", csr.linear_candidates), case)


@settings(max_examples=40)
@given(st.data(), st.sampled_from([1, 2, (1, 2)]), st.sampled_from([0, 0, 0, 1]))
def test_a_1x1_convolution_is_pytorchs(data, stride, padding):
    shapes = [(2, 16, 5, 4), (32, 16, 1, 1), (32,)]
    special = (0,) if padding else (0, 1, -1)  # with padding, a dense kernel runs
    cases = operators.cases(shapes, layouts=("nhwc",), special=special, through_data=(0, 1))
    layer = pruning(F.conv2d, "convolution", csr.convolution_candidates, stride, padding)
    assert_as_pytorch(layer, data.draw(cases))


@settings(max_examples=30)
@given(
    st.tuples(*[st.sampled_from([2, 7, 32, 65, 200, 1090])] * 3),
    st.sampled_from([0.0, 0.02, 0.3, 1.0]),
    st.sampled_from([1, 3, 64]),
    st.booleans(),
)
def test_the_products_are_right_for_any_shape_density_and_thread_count(
    sizes, density, threads, lists_rows
):
    torch.manual_seed(0)
    samples, outputs, inputs = sizes
    mask = torch.rand(outputs, inputs) < density
    weight, bias = torch.randn(outputs, inputs) * mask, torch.randn(outputs)
    x, grad = torch.randn(samples, inputs), torch.randn(samples, outputs)
    live = torch.arange(samples) % 3 < (2 if lists_rows else 3)
    rows = LiveRows(live, int(live.sum())) if lists_rows else None
    with using(threads):
        found = (
            csr.multiply(x, weight, bias, 0.3, rows),
            csr.multiply(grad, weight.t(), None, 0.3, rows),
            csr.weight_gradient(grad, x, mask, csr.Pruning(0.3), rows),
        )
    live = live.unsqueeze(1)
    expected = F.linear(x, weight, bias) * live, grad @ weight * live, (grad * live).t() @ x * mask
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_scratch_memory_is_bounded_at_64_threads():
    shape = 1 << 20, 4096, 4096, 4096 * 4096 // 8
    with using(64):
        sizes = [native_library.call(f"{name}_workspace", shape) for name in ("spmm", "sddmm")]
    assert max(sizes) < 32 << 20


def test_the_products_round_at_most_four_times_as_much_as_pytorchs():
    torch.manual_seed(0)
    mask = torch.rand(64, 2100) < 0.2
    weight, x = torch.randn(64, 2100) * mask, torch.randn(64, 2100) + 1
    tall, grad, few = torch.randn(30000, 64) + 1, torch.randn(30000, 64), mask[:, :64].contiguous()
    for ours, plain in (
        (csr.multiply(x, weight, None, 0.2), lambda kind: x.to(kind) @ weight.to(kind).t()),
        (
            csr.weight_gradient(grad, tall, few, csr.Pruning(0.2)),
            lambda k: grad.to(k).t() @ tall.to(k) * few,
        ),
    ):
        exact = plain(torch.float64)
        assert (ours - exact).norm() <= 4 * (plain(torch.float32) - exact).norm()


def test_the_tuner_times_the_sparse_gradient_under_a_key_with_the_density():
    mask = torch.rand(40, 40) < 0.1
    weight = nn.Parameter(torch.randn(40, 40) * mask)
    with forcing.forced("first"), forcing.native_calls() as seen:
        dense = linear.candidates(torch.randn(9, 40), weight)
        offers = [csr.linear_candidates(dense, "GEMM", csr.Pruning(d, mask)) for d in (0.1, 0.2)]
        timer.step_of(offers[1].implementations["CSR"], dense.operands)()
    assert "sddmm" in seen and offers[0].key != offers[1].key
