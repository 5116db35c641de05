"""Winograd's method with its products in int16, against a direct convolution in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import using

from nano_accel.ops import layouts
from nano_accel.ops.convolution_algorithms import ConvShape, Int16Winograd, Side
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="it is in the native library")


def operands(images=3, inputs=80, out=48, sides=(9, 14), padding=1):
    torch.manual_seed(0)
    grad = torch.randn(images, out, *(side + 2 * padding - 2 for side in sides))
    return torch.randn(images, inputs, *sides), torch.randn(out, inputs, 3, 3), grad


def pairs(x, weight, grad):
    """Ours and the exact one, of the output and of the two gradients."""
    padding = (grad.shape[2] - x.shape[2]) // 2 + 1
    sides = (Side.of(side, 3, 1, 1, padding, padding) for side in x.shape[2:])
    shape = ConvShape(*x.shape[:2], len(weight), *sides, False)
    x, grad = layouts.as_image(x), layouts.as_image(grad)
    output = Int16Winograd.forward(x, weight, None, shape)
    found = output, *Int16Winograd.backward(x, weight, grad, (True, True), shape)
    leaves = x.double().requires_grad_(), weight.double().requires_grad_()
    exact = F.conv2d(*leaves, padding=padding)
    return [
        *zip(
            found, (exact.detach(), *torch.autograd.grad(exact, leaves, grad.double())), strict=True
        )
    ]


def error(ours, exact, dim=None):
    return ((ours - exact).norm(dim=dim) / exact.norm(dim=dim)).max().item()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.integers(2, 7),
    st.sampled_from([32, 80, 128]),
    st.sampled_from([32, 48, 144]),
    st.tuples(st.integers(3, 14), st.integers(3, 14)),
    st.integers(0, 2),
    st.sampled_from([1, 2, 64]),
)
def test_all_three_products_are_in_int16_with_a_small_error(
    images, inputs, out, sides, padding, threads
):
    x, weight, grad = operands(images, inputs, out, sides, padding)
    with using(threads):
        errors = [error(*pair) for pair in pairs(x.relu(), weight, grad)]
    assert max(errors) < 6e-4
    assert min(errors[:2]) > 1e-5
    # The filters' gradient sums over tiles. With a scale for each tile, nothing is rounded.
    assert errors[2] > 1e-5 or threads == 64 or images * sides[0] * sides[1] < 100


@pytest.mark.parametrize("kept", [0.003, 0.05, 0.5])
@pytest.mark.parametrize("by_pixel", [False, True])
@pytest.mark.parametrize("kept_weights", [0.02, 1])
def test_exact_zeros_stay(kept, by_pixel, kept_weights):
    x, weight, grad = operands()
    for each in (x, grad):
        each *= torch.rand_like(each[:, :1] if by_pixel else each) < kept
        each *= 10 ** torch.rand(len(each), 1, 1, 1).mul(-3)
        each[:, 5] = 0
    weight *= torch.rand_like(weight) < kept_weights
    for ours, exact in pairs(x, weight, grad):
        assert not ours[exact == 0].any()
        assert (ours - exact).norm() <= 5e-3 * exact.norm()


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e12, 1e30])
def test_equal_values_of_any_size_do_not_overflow(size):
    """They meet the bound of Cauchy and Schwarz."""
    x, weight, grad = map(torch.ones_like, operands())
    assert all(error(*pair) < 1e-3 for pair in pairs(x * size, weight, grad))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_nan_and_infinity_show_where_a_direct_sum_has_them(value, place):
    given = operands(padding=1 if place == 0 else 0)
    given[place][1, 7, 2, 2] = value
    for ours, exact in pairs(*given):
        torch.testing.assert_close(ours.double(), exact, atol=0.1, rtol=0, equal_nan=True)


def test_channels_that_differ_by_a_million_run_in_float32():
    x, weight, grad = operands(inputs=64)
    units = torch.logspace(0, 6, 64)[:, None, None]
    assert error(*pairs(x * units, weight / units, grad)[0]) < 1e-5


def test_a_bright_pixel_does_not_drown_its_tile():
    x, weight, grad = operands()
    x[1, :, 4, 4] *= 3000
    assert error(*pairs(x, weight, grad)[0], dim=1) < 5e-3
