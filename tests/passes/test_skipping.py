"""The product that skips zeros gives what a dense one gives."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from threads import using
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate, native_library
from nano_accel.kernels import linear, matmul
from nano_accel.tuning import Tuner

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="no native library")


def dense(left, right, bias, dtype):
    return left @ right + (0 if bias is None else bias)


def refused(*factors):
    raise AssertionError("the zeros were not skipped")


def matrix(rows, columns, turned, share=1.0):
    values = torch.randn(rows, columns) * (torch.rand(rows, columns) < share)
    return values.t().contiguous().t() if turned else values


@settings(max_examples=100)
@given(
    sizes=st.tuples(*[st.integers(8, 140) | st.integers(500, 1100)] * 3),
    turned=st.tuples(st.booleans(), st.booleans()),
    share=st.sampled_from([0, 0.02, 0.4]),
    has_bias=st.booleans(),
    threads=st.integers(2, 5),
)
@example(sizes=(1024, 192, 256), turned=(True, False), share=0.4, has_bias=True, threads=2)
def test_it_is_a_product_whatever_the_threads(sizes, turned, share, has_bias, threads):
    torch.manual_seed(0)
    left, right = matrix(*sizes[:2], turned[0], share), matrix(*sizes[1:], turned[1])
    left[0].normal_()  # a row that leaves nothing out
    bias, found = torch.randn(sizes[2]) if has_bias else None, []
    for count in (1, threads):
        with using(count):
            found.append(matmul.sparse_multiply(refused, left, right, bias, torch.float32))
    assert torch.equal(*found)
    assert_close(found[0], dense(left, right, bias, None), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [(0, 0), (199, 130), (100, 64)])
@pytest.mark.parametrize("factor", [0, 1])
def test_an_infinity_or_a_nan_spreads_as_in_a_dense_product(value, place, factor):
    torch.manual_seed(0)
    factors = matrix(200, 200, False, 0.3), matrix(200, 131, True)
    factors[factor][place] = value
    found, wanted = matmul.sparse_multiply(dense, *factors, None, None), dense(*factors, None, None)
    assert not wanted.isfinite().all()
    assert_close(found, wanted, atol=1e-4, rtol=1e-5, equal_nan=True)


def test_a_factor_with_few_zeros_goes_to_the_dense_product():
    with pytest.raises(AssertionError, match="not skipped"):
        matmul.sparse_multiply(refused, matrix(64, 64, False, 0.8), torch.ones(64, 64), None, None)


@pytest.mark.parametrize("shape", [(32, 32), (256, 1024), (8, 128, 784)])
def test_the_input_that_it_is_timed_on_has_enough_zeros(shape):
    x = linear._half_zeros(torch.Size(shape)).flatten(0, -2)
    assert 0.45 < x.mean() < 0.55
    assert torch.equal(matmul.sparse_multiply(refused, x, torch.eye(shape[-1]), None, None), x)


@pytest.mark.parametrize("fastest", ["PyTorch", "oneDNN", "panels"])
def test_a_model_with_relus_learns_as_in_plain(both, monkeypatch, fastest):
    def choose(tuner, question, ways, measure):
        return next(way for way in ("skipping", fastest, ways[0]) if way in ways)

    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return [*model.parameters(), x.grad]

    calls, call = [], native_library.call
    monkeypatch.setattr(
        native_library, "call", lambda *given: calls.append(given[0]) or call(*given)
    )
    monkeypatch.setattr(Tuner, "choose", choose)
    monkeypatch.setattr(linear, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(linear, "_FEWEST_TO_SKIP", 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 100), nn.ReLU(inplace=True), nn.Linear(100, 70))
    assert_close(*both(train, model, torch.randn(3, 50, 40, requires_grad=True)))
    # In each step: the second layer's output, and both gradients of the first.
    assert calls.count("sparse_gemm") == 2 * 3


def test_it_is_tuned_for_a_large_layer_and_draws_no_number(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, x = nn.Linear(512, 512), torch.randn(128, 512)
    function, state = accelerate(lambda model: model(x)), torch.get_rng_state()
    assert_close(function(model), model(x))
    assert torch.equal(state, torch.get_rng_state())
    assert any(question.startswith("zeros in linear 512") for question in function.report.tuned)
