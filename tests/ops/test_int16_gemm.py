"""The block-scaled int16 GEMM, against float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import using

from nano_accel.ops import gemm
from nano_accel.ops.rows import Listed
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="it is in the native library")

SIZES = st.sampled_from([1, 2, 5, 16, 33, 48, 97, 200, 513, 1030])
LAYOUTS = [*itertools.product([False, True], repeat=2)]
in_each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)
drawn = settings(max_examples=60, derandomize=True, deadline=None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def multiply(a, b, layout=(False, False), bias=None):
    """Also gives the share of the work that ran in float32."""
    a, b = (x.t().contiguous().t() if flip else x for x, flip in zip((a, b), layout, strict=True))
    out, shape = torch.full((len(a), b.shape[1]), math.nan), (*a.shape, b.shape[1])
    factors = gemm.matrix(a), gemm.matrix(b)
    return out, native_library.call("int16_gemm", *factors, bias, out, len(a), shape)


def error(found, a, b, dim=None):
    exact = a.double() @ b.double()
    return ((found - exact).norm(dim=dim) / exact.norm(dim=dim)).max().item()


@drawn
@given(SIZES, SIZES, SIZES, st.sampled_from(LAYOUTS), st.booleans())
def test_each_result_is_within_the_rounding_of_its_factors(rows, depth, columns, layout, adds):
    a = torch.randn(rows, depth) * torch.logspace(-6, 6, rows)[:, None]
    b = torch.randn(depth, columns) * torch.logspace(6, -6, columns)
    bias = torch.randn(columns) * adds
    found, _ = multiply(a, b, layout, bias if adds else None)
    limit = 1e-4 * a.norm(dim=1)[:, None] * b.norm(dim=0) + 1e-6 * bias.abs()
    assert ((found - (a.double() @ b.double() + bias)).abs() <= limit).all()


@in_each_layout
@pytest.mark.parametrize("change", [torch.clone, torch.relu, lambda x: x**3, lambda x: x + 3])
def test_usual_values_stay_in_int16_with_a_small_error(layout, change):
    a, b = change(torch.randn(100, 1024)), torch.randn(1024, 80)
    found, in_float32 = multiply(a, b, layout)
    assert in_float32 == 0
    assert 1e-5 < error(found, a, b) < 3e-4


def test_sums_that_cancel_stay_in_int16():
    a, b = torch.randn(24, 256).repeat(1, 2), torch.randn(256, 32)
    found, in_float32 = multiply(a, torch.cat([b, -b]))
    assert in_float32 == 0
    assert not found.any()


@in_each_layout
def test_parallel_vectors_do_not_overflow(layout):
    """They meet the bound of Cauchy and Schwarz. Equal values all round the same way."""
    steps = (torch.arange(512) <= torch.arange(512)[:, None]).float()
    for a in (steps, steps * torch.rand(512, 512), steps * torch.randn(512).sign() * 1e10):
        for b in (a.t(), -a.t()):
            found, _ = multiply(a, b.contiguous(), layout)
            exact = (a.double() * b.t()).sum(1)
            assert (found.diagonal() / exact - 1).abs().max() < 1e-3


@in_each_layout
@pytest.mark.parametrize("size", [1e-42, 1e-30, 1e-21, 2e-15, 1e14, 1e19, 1e30])
def test_values_of_any_size_keep_their_digits(layout, size):
    a, b = torch.randn(20, 600) * size, torch.randn(600, 40) * min(1 / size, 1e30)
    assert error(multiply(a, b, layout)[0], a, b) < 3e-4


@drawn
@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from([math.nan, math.inf, -math.inf]),
    st.integers(0, 1),
    st.integers(0, 1 << 20),
    st.booleans(),
)
def test_nan_and_infinity_show_where_float32_has_them(layout, value, side, place, meets_zeros):
    factors = [torch.randn(21, 530), torch.randn(530, 37)]
    factors[side].view(-1)[place % factors[side].numel()] = value
    factors[1 - side] *= not meets_zeros
    exact = (factors[0][:, :, None] * factors[1]).sum(1)
    found, _ = multiply(*factors, layout)
    torch.testing.assert_close(found, exact, atol=0.05, rtol=0, equal_nan=True)


@in_each_layout
def test_exact_zeros_stay(layout):
    a, b = (torch.randn(shape) * (torch.rand(shape) < 0.04) for shape in [(70, 600), (600, 90)])
    a[10:30], b[:, 40:80] = 0, 0
    found, _ = multiply(a, b, layout)
    assert not found[a.abs() @ b.abs() == 0].any()
    assert error(found, a, b) < 3e-4


@in_each_layout
def test_features_that_differ_by_a_million_run_in_float32(layout):
    scales = torch.logspace(0, 6, 300)
    a, b = torch.randn(110, 300) * scales, torch.randn(300, 600) / scales[:, None]
    found, in_float32 = multiply(a, b, layout)
    assert in_float32 == 1
    assert error(found, a, b) < 1e-6


@in_each_layout
@pytest.mark.parametrize("is_row", [False, True])
def test_one_unit_that_reads_only_a_small_feature_keeps_it(layout, is_row):
    a, b = torch.randn(300, 256), torch.randn(256, 700)
    a[:, 7] *= 1e-6
    b[:, 50] = torch.arange(256) == 7
    a, b = (b.t().contiguous(), a.t().contiguous()) if is_row else (a, b)
    found, in_float32 = multiply(a, b, layout)
    assert 0 < in_float32 < 0.4
    assert error(found, a, b, dim=int(is_row)) < 4e-4


@in_each_layout
def test_a_product_that_often_needs_float32_is_float32s(layout):
    a, b = torch.randn(200, 300), torch.randn(300, 400)
    a[::12, 0], b[0] = 1e8, 0
    found, in_float32 = multiply(a, b, layout)
    assert in_float32 == 1
    assert torch.equal(found, gemm.multiply(a, b, None, torch.float32))


@pytest.mark.parametrize("arithmetic", ["int16", "bf16"])
@pytest.mark.parametrize("is_uneven", [False, True])
def test_listed_rows_give_what_a_copy_of_them_gives(arithmetic, is_uneven):
    product, is_listed = gemm.Coarse(arithmetic), torch.rand(900) < 0.7
    x, grad, weight = torch.randn(900, 70), torch.randn(900, 50), torch.randn(70, 50)
    rows, bias = is_listed.nonzero().view(-1), torch.randn(50)
    x[~is_listed] = grad[~is_listed] = math.nan
    if is_uneven:
        x[rows[::299], 3] = 1e20
    expected = torch.zeros(900, 50).index_copy_(0, rows, product(x[rows], weight, bias))
    listed = Listed(rows, len(rows))
    assert torch.equal(product(x, weight, bias, rows=listed), expected)
    assert torch.equal(product.transposed(x, grad, listed), product(x[rows].t(), grad[rows], None))


@in_each_layout
def test_the_number_of_threads_changes_no_bit(layout):
    a, b = torch.randn(230, 520), torch.randn(520, 1100)
    a[::50, 0], b[0, 500:] = 1e8, 0
    results = []
    for threads in (1, 3, 64):
        with using(threads):
            results.append(multiply(a, b, layout))
    assert 0 < results[0][1] < 1
    assert all(torch.equal(found, results[0][0]) for found, _ in results)
