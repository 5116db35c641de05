"""The products that PyTorch hands to its BLAS run in our GEMM, with the same results."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threads import using
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.system import native_library

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:Nothing in this call"),
    pytest.mark.skipif(not native_library.pytorchs_function("sgemm_"), reason="needs a BLAS"),
]


@pytest.fixture(autouse=True)
def ours_is_faster(monkeypatch):
    monkeypatch.setattr(Tuner, "choose", lambda _, key, names, measure: names[key == "sgemm"])


def matrix(r, *shape):
    """With gaps between its rows or its columns, and NaNs in them."""
    *batch, rows, columns = shape
    is_transposed, gap = r.random() < 0.5, r.choice([0, 0, 3])
    outer, inner = (columns, rows) if is_transposed else (rows, columns)
    own = torch.full((*batch, outer, inner + gap), torch.nan)[..., :inner].normal_()
    return own.mT if is_transposed else own


def products(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    rows, depth, columns = (r.choice([r.randint(1, 20), r.randint(1, 400)]) for _ in range(3))
    depth *= r.choice([1, 1, 1, 5])
    batch = r.choice([(), (), (r.randint(1, 5),)])
    a, b = matrix(r, *batch, rows, depth), matrix(r, *batch, depth, columns)
    out, scales = matrix(r, *batch, rows, columns), {"beta": r.choice([0, 1, 1, 0.5])}
    scales["alpha"] = r.choice([1, 1, 1, 2])
    if not scales["beta"]:
        out.fill_(torch.nan)
    return a @ b, (out.baddbmm_ if batch else out.addmm_)(a, b, **scales)


def test_any_shape_layout_and_scale_gives_plains_product():
    fast = accelerate(lambda: [*map(products, range(300))])
    with using(3):
        assert_close(fast(), fast.__wrapped__(), atol=5e-4, rtol=1e-5)
    assert fast.report.uses["blas"] > 300


def test_it_reaches_checkpointed_layers_and_second_derivatives(both):
    def function(model, x):
        y = checkpoint(model, x, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return model[0].weight.grad

    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    x, fast = torch.randn(40, 40, requires_grad=True), accelerate(function)
    assert_close(*both(function, model, x), atol=1e-4, rtol=1e-4)
    fast(model, x)
    assert fast.report.uses["blas"] >= 8 and fast.report.in_kernels > 0


def test_another_thread_and_later_code_keep_pytorchs():
    x, found = torch.randn(64, 300), []
    expected = x @ x.T

    @accelerate
    def function():
        (thread := threading.Thread(target=lambda: found.append(x @ x.T))).start()
        thread.join()

    function()
    assert "blas" in function.report.skipped
    assert torch.equal(found[0], expected) and torch.equal(x @ x.T, expected)


def test_a_thread_that_has_followed_one_call_has_pytorchs_in_the_next():
    x, model = torch.randn(64, 300), nn.Linear(300, 64)
    expected = x @ x.T
    with ThreadPoolExecutor(1) as pool:
        accelerate(lambda model: pool.submit(model, x).result())(model)
        found = accelerate(lambda: pool.submit(torch.mm, x, x.T).result())()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["blas", "matmul"])
def test_it_can_be_disabled(name):
    fast = accelerate(lambda x: x @ x.T, disable=[name])
    x = torch.randn(64, 300)
    assert torch.equal(fast(x), x @ x.T) and "blas" not in fast.report.uses
