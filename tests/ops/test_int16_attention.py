"""Our attention kernel with its products in int16, against float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import using

from nano_accel.ops import attention
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="it is in the native library")


def operands(queries=70, keys=70, width=64):
    torch.manual_seed(0)
    return [torch.randn(2, n, 2, width).transpose(1, 2) for n in (queries, keys, keys, queries)]


def pairs(query, key, value, grad, mask=None, causal=False, dtype=torch.float64):
    """Ours and PyTorch's, of the output and of the three gradients."""
    options = attention._Options(causal, query.shape[-1] ** -0.5, 0.0)

    def in_int16(*given):
        kernel = functools.partial(attention._as_flash, attention._Int16Fused)
        return attention._if_finite(kernel, options, *given, mask)

    def plain(*given):
        return F.scaled_dot_product_attention(*given, mask, is_causal=causal)

    results = []
    for function, own in ((in_int16, torch.float32), (plain, dtype)):
        leaves = [x.detach().to(own).requires_grad_() for x in (query, key, value)]
        output = function(*leaves)
        results.append([output.detach(), *torch.autograd.grad(output, leaves, grad.to(own))])
    return [*zip(*results, strict=True)]


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.sampled_from([32, 49, 130]),
    st.sampled_from([33, 96, 300, 530]),
    st.sampled_from([32, 40, 64, 512]),
    st.sampled_from(["all", "causal", "window"]),
    st.sampled_from([1, 2, 64]),
)
def test_forward_and_backward_are_in_int16_with_a_small_error(queries, keys, width, kind, threads):
    mask = (torch.arange(keys) > keys // 3).expand(queries, keys) if kind == "window" else None
    with using(threads):
        found = pairs(*operands(queries, keys, width), mask, kind == "causal")
    assert all(1e-5 < error(*pair) < 5e-4 for pair in found)


def test_masked_keys_and_unread_queries_get_exact_zeros():
    *given, grad = operands()
    grad[:, :, 20:33] = 0
    mask = (torch.arange(70) % 3 > 0).expand(70, 70)
    _, of_query, *of_keys = (ours for ours, _ in pairs(*given, grad, mask))
    assert not of_query[:, :, 20:33].any()
    assert not any(each[:, :, ::3].any() for each in of_keys)


def test_huge_values_behind_a_mask_drown_nothing():
    query, key, value, grad = operands()
    key[:, :, ::3] *= 1e6
    value[:, :, ::3] *= 1e6
    mask = (torch.arange(70) % 3 > 0).expand(70, 70)
    assert all(error(*pair) < 5e-4 for pair in pairs(query, key, value, grad, mask))


def test_features_that_differ_by_a_million_keep_their_digits():
    (query, key, value, grad), units = operands(), torch.logspace(0, 6, 64)
    assert error(*pairs(query * units, key / units, value, grad)[0]) < 5e-4


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e12, 1e30])
def test_equal_values_of_any_size_do_not_overflow(size):
    """They meet the bound of Cauchy and Schwarz."""
    query, key, value, grad = map(torch.ones_like, operands(keys=300))
    output, *_, of_value = pairs(query, key, value * size, grad)
    assert error(*output) < 1e-3
    assert error(*of_value) < 1e-3


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", range(4))
def test_nan_and_infinity_show_where_float32_has_them(value, place):
    given = operands()
    given[place][1, 0, 40, 7] = value
    for ours, theirs in pairs(*given, causal=True, dtype=torch.float32):
        torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0, equal_nan=True)
