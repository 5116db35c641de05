import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from operators import DTYPES, assert_candidates_agree
from threads import using
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.autotune import Tuner, timer
from nano_accel.ops import gemm, linear
from nano_accel.ops.rows import Listed
from nano_accel.system import native_library, torch_private

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=200)
@given(data=st.data(), bias=st.booleans())
def test_it_behaves_as_pytorchs(data, bias):
    rows = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    inputs, out = (data.draw(st.integers(2, 70)) for _ in range(2))
    shapes = [(*rows, inputs), (out, inputs), (out,)][: 2 + bias]
    case = data.draw(operators.cases(shapes, special=(0, 1, -1), through_data=(0, 1)))
    operators.assert_as_pytorch(lambda *operands: F.linear(*operands), case)


@pytest.mark.parametrize("turn", ["first", "second", "third"])
def test_its_result_may_be_added_to_a_transposed_input_in_place(turn):
    case = operators.Case([(4, 8, 6), (8, 8)], turn)
    operators.assert_as_pytorch(lambda x, weight: (y := x.mT).add_(F.linear(y, weight)), case)


@pytest.mark.parametrize(
    "operands",
    [
        (torch.ones(8, 7), torch.ones(8, 8)),
        (torch.ones(8, 8).double(), torch.ones(8, 8)),
        (torch.ones(8, 8), torch.ones(8, 8), torch.ones(7)),
        (torch.ones(()), torch.ones(8, 8)),
        (torch.ones(8, 8), torch.ones(2, 8, 8)),
    ],
)
def test_bad_arguments_get_pytorchs_error(operands):
    operators.assert_same_error(F.linear, *operands)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=80)
@given(
    sizes=st.tuples(*[st.integers(2, 70) | st.integers(250, 1100)] * 3),
    bias=st.booleans(),
    threads=st.integers(1, 6),
    dtypes=st.tuples(DTYPES, DTYPES),
    autocast=st.booleans(),
)
def test_each_gemm_is_a_linear_layer(sizes, bias, threads, dtypes, autocast):
    torch.manual_seed(0)
    layer = nn.Linear(*sizes[1:], bias).to(dtypes[0])
    x = torch.randn(sizes[:2], dtype=dtypes[autocast], requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        candidates = linear.candidates(x, layer.weight, layer.bias)
    with using(1):
        alone = candidates.implementations["GEMM"](*candidates.operands)
    with using(threads):
        assert_candidates_agree(candidates, alone.dtype, autocast)
        assert torch.equal(candidates.implementations["GEMM"](*candidates.operands), alone)


@pytest.mark.usefixtures("every_pass_applies")
def test_under_the_users_autocast_weights_may_change_before_backward(both):
    def function(model, x):
        with torch.autocast("cpu"):
            loss = model(x).float().square().mean()
        with torch.no_grad():
            model.weight.zero_()
        return torch.autograd.grad(loss, x)

    x = torch.randn(8, 8, requires_grad=True)
    assert_close(*both(function, nn.Linear(8, 8), x), atol=2e-3, rtol=0)


INPUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda x: x[:1].expand_as(x),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="PyTorch lacks oneDNN")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.integers(1, 6), max_size=3),
    widths=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    bias=st.booleans(),
    frozen=st.sampled_from([None, "weight", "input"]),
    layout=st.sampled_from(list(INPUTS)),
    transposed_weight=st.booleans(),
)
def test_outputs_and_gradients_are_plain(
    both, rows, widths, bias, frozen, layout, transposed_weight
):
    def function(model, x):
        output = model(INPUTS[layout](x))
        output.mul_(2).square().mean().backward()
        return output, x.grad, [parameter.grad for parameter in model.parameters()]

    torch.manual_seed(0)
    model = nn.Linear(*widths, bias)
    if transposed_weight:
        model.weight.data = model.weight.data.t().contiguous().t()
    model.weight.requires_grad_(frozen != "weight")
    x = torch.randn(*rows, widths[0], requires_grad=frozen != "input")
    assert_close(*both(function, model, x), atol=1e-5, rtol=1e-5)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="PyTorch lacks oneDNN")
def test_forward_and_backward_really_run_through_onednn(monkeypatch):
    calls, kernel = [], torch_private.onednn_linear
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *a: calls.append(1) or kernel(*a))
    model = nn.Linear(4, 4)
    accelerate(lambda: model(torch.ones(4, 4, requires_grad=True)).sum().backward())()
    assert len(calls) == 3


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="PyTorch lacks oneDNN")
def test_the_users_own_autocast_is_kept():
    @accelerate
    def function(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(torch.ones(4, 4))

    assert function(nn.Linear(4, 4)).dtype is torch.bfloat16


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="PyTorch lacks oneDNN")
def test_a_wrong_shape_raises_the_plain_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        accelerate(lambda model: model(torch.ones(4, 5)))(nn.Linear(4, 4))


def dense(left, right, bias, dtype):
    return left @ right + (0 if bias is None else bias)


def refused(*factors):
    raise AssertionError("the zeros were not skipped")


def matrix(rows, columns, transposed, share=1.0):
    values = torch.randn(rows, columns) * (torch.rand(rows, columns) < share)
    return values.t().contiguous().t() if transposed else values


@settings(max_examples=100)
@given(
    sizes=st.tuples(*[st.integers(8, 140) | st.integers(500, 1100)] * 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
    share=st.sampled_from([0, 0.02, 0.4]),
    has_bias=st.booleans(),
    threads=st.integers(2, 5),
)
@example(sizes=(1024, 192, 256), transposed=(True, False), share=0.4, has_bias=True, threads=2)
def test_it_is_a_product_whatever_the_threads(sizes, transposed, share, has_bias, threads):
    torch.manual_seed(0)
    left, right = matrix(*sizes[:2], transposed[0], share), matrix(*sizes[1:], transposed[1])
    left[0].normal_()  # a row that leaves nothing out
    bias, found = torch.randn(sizes[2]) if has_bias else None, []
    for count in (1, threads):
        with using(count):
            found.append(gemm.sparse_multiply(refused, left, right, bias, torch.float32))
    assert torch.equal(*found)
    assert_close(found[0], dense(left, right, bias, None), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [(0, 0), (199, 130), (100, 64)])
@pytest.mark.parametrize("factor", [0, 1])
def test_an_infinity_or_a_nan_spreads_as_in_a_dense_product(value, place, factor):
    torch.manual_seed(0)
    factors = matrix(200, 200, False, 0.3), matrix(200, 131, True)
    factors[factor][place] = value
    found, wanted = gemm.sparse_multiply(dense, *factors, None, None), dense(*factors, None, None)
    assert not wanted.isfinite().all()
    assert_close(found, wanted, atol=1e-4, rtol=1e-5, equal_nan=True)


def test_a_factor_with_few_zeros_goes_to_the_dense_product():
    with pytest.raises(AssertionError, match="not skipped"):
        gemm.sparse_multiply(refused, matrix(64, 64, False, 0.8), torch.ones(64, 64), None, None)


@pytest.mark.parametrize("shape", [(32, 32), (256, 1024), (8, 128, 784)])
def test_the_input_that_it_is_timed_on_has_enough_zeros(shape):
    x = linear._half_zeros(torch.Size(shape)).flatten(0, -2)
    assert 0.45 < x.mean() < 0.55
    assert torch.equal(gemm.sparse_multiply(refused, x, torch.eye(shape[-1]), None, None), x)


@pytest.mark.parametrize("fastest", ["PyTorch", "oneDNN", "GEMM"])
def test_a_model_with_relus_learns_as_in_plain(both, monkeypatch, fastest):
    def choose(tuner, key, implementations, measure):
        return next(
            implementation
            for implementation in ("sparse GEMM", fastest, implementations[0])
            if implementation in implementations
        )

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
    monkeypatch.setattr(linear, "_FEWEST_MACS", 1)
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
    assert any(key.startswith("zeros in linear") for key in function.report.tuned)


def test_large_layers_share_a_choice_that_is_timed_on_a_part_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes, step_of = [], timer.step_of
    monkeypatch.setattr(
        timer, "step_of", lambda way, given: sizes.append(given[1].shape) or step_of(way, given)
    )
    model = nn.Sequential(nn.Linear(300, 2000), nn.Linear(2000, 500), nn.Linear(500, 400))
    function, x = accelerate(lambda model: model(x)), torch.randn(300, 300)
    assert_close(function(model), model(x))
    assert sum(key.startswith("linear") for key in function.report.tuned) == 1
    assert {*sizes} == {(768, 300)}


@pytest.mark.parametrize("widths", [(1, 1), (1, 20), (20, 1), (2, 2)])
def test_listed_rows_may_be_one_column_wide(widths):
    left, right = (torch.randn(40, width) for width in widths)
    rows, weight = torch.tensor([1, 2, 5, 17, 18, 19, 30, 39]), torch.randn(widths)
    found = gemm.multiply_transposed(left, right, listed := Listed(rows, len(rows)))
    torch.testing.assert_close(found, left[rows].T @ right[rows])
    expected = torch.zeros_like(right).index_copy_(0, rows, left[rows] @ weight)
    for each in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(gemm.multiply(left, each, None, torch.float32, listed), expected)
