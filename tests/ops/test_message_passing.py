import math
import weakref

import forcing
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.studies.operators import aggregate_in_pytorch as in_pytorch
from nano_accel.ops import message_passing
from nano_accel.ops.message_passing import aggregate, fits
from nano_accel.system.patching import patched

pytestmark = pytest.mark.usefixtures("kernels")
FLOATS = "x", "weight", "base"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(message_passing, "_cache", ())


def graph(nodes=9, rows=7, edges=30, heads=1, width=5, seed=0):
    torch.manual_seed(seed)
    return {
        "x": torch.randn(nodes, heads * width),
        "source": torch.randint(nodes, (edges,)),
        "weight": torch.randn(edges, heads),
        "target": torch.randint(rows, (edges,)),
        "base": torch.randn(rows, heads * width),
        "rows": rows,
    }


def results(function, operands, learning=FLOATS, between=lambda _: None, twice=False):
    """The output and the gradients, or the type of the error."""
    leaves = {n: operands[n].detach().requires_grad_() for n in learning if operands[n] is not None}
    own = operands | {name: leaf.clone() for name, leaf in leaves.items()}
    output = function(**own)
    found = [output.detach().clone()]
    between(own | {"output": output})
    if not leaves:
        return found
    seed = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1)).t()
    try:
        grads = torch.autograd.grad(output, [*leaves.values()], seed.to(output), create_graph=twice)
        if twice and (total := sum(grad.square().sum() for grad in grads)).requires_grad:
            grads += torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
    except RuntimeError as error:
        return str(error).partition(":")[0]
    return [*found, *grads]


@settings(max_examples=200)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 60)),
    heads=st.integers(1, 3),
    width=st.integers(1, 20) | st.sampled_from([64, 131]),
    missing=st.sets(st.sampled_from(["weight", "base"])),
    learning=st.sets(st.sampled_from(FLOATS)).map(sorted),
    strided=st.sets(st.sampled_from(["source", "target", "weight", "base"])),
    dtype=st.sampled_from([torch.int64, torch.int32]),
    special=st.sampled_from([None, math.nan, math.inf]),
    twice=st.booleans(),
    threads=st.sampled_from([1, 2, 3, 64]),
)
def test_it_is_gather_scale_and_scatter(
    sizes, heads, width, missing, learning, strided, dtype, special, twice, threads
):
    operands = graph(*sizes, heads, width)
    operands |= {name: operands[name].to(dtype) for name in ("source", "target")}
    operands |= {name: operands[name].repeat_interleave(2, -1)[..., ::2] for name in strided}
    operands |= dict.fromkeys(missing)
    if special:
        operands["x"][-1, 0] = special
    with patched(torch, "get_num_threads", lambda: threads):
        found = results(aggregate, operands, learning, twice=twice)
    expected = results(in_pytorch, operands, learning, twice=twice)
    assert found[0].is_contiguous()
    for ours, theirs in zip(found, expected, strict=True):
        # Whether a sum with an infinity ends as one or as a NaN depends on its order.
        ours, theirs = (each.detach().nan_to_num(*[math.nan] * 3) for each in (ours, theirs))
        limit = 1e-5 * max(theirs.nan_to_num(0).abs().max().item(), 1)
        assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)


@pytest.mark.parametrize("learning", [["x"], ["weight"], ["base"], FLOATS], ids="+".join)
@pytest.mark.parametrize("name", [*FLOATS, "source", "target", "output"])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_change_before_backward_works_or_raises_as_in_plain(learning, name, through_data):
    def change(tensors):
        tensor = tensors[name].data if through_data else tensors[name]
        tensor.mul_(0.5) if tensor.is_floating_point() else tensor.floor_divide_(2)

    found, expected = (results(each, graph(), learning, change) for each in (aggregate, in_pytorch))
    if isinstance(expected, str):
        assert found == expected
    else:
        assert_close(found, expected)


def test_a_batch_of_gradients_works():
    def jacobian(function):
        def call(x, weight):
            return function(**operands | {"x": x, "weight": weight})

        inputs = operands["x"], operands["weight"]
        return torch.autograd.functional.jacobian(call, inputs, vectorize=True)

    operands = graph(heads=2)
    assert_close(jacobian(aggregate), jacobian(in_pytorch))


def test_rows_are_summed_in_the_edges_order_on_any_number_of_threads():
    operands = graph(300, 200, 70_000) | {"weight": None}
    operands["target"][::3] = 5
    expected = results(in_pytorch, operands)
    for threads in (1, 3, 64):
        message_passing._cache = ()
        with patched(torch, "get_num_threads", lambda threads=threads: threads):
            assert_close(results(aggregate, operands), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("heads", "width"), [(1, 64), (4, 7), (1, 1000)])
def test_it_rounds_at_most_four_times_as_much(heads, width):
    operands = graph(100, 100, 2000, heads, width)
    exact = results(in_pytorch, operands | {name: operands[name].double() for name in FLOATS})
    found = zip(results(aggregate, operands), results(in_pytorch, operands), exact, strict=True)
    for ours, plain, true in found:
        assert (ours - true).norm() <= 4 * (plain - true).norm()


def test_edges_are_sorted_once_until_a_value_changes():
    def sorts():
        with forcing.native_calls() as seen:
            assert_close(
                results(aggregate, operands), results(in_pytorch, operands), atol=1e-3, rtol=0
            )
        return "sort_edges" in seen

    operands = graph(500, 400, 20_000)
    assert sorts()
    operands["source"] = operands["source"].clone()
    assert not sorts()
    for name in ("source", "target"):
        operands[name].numpy()[-1] ^= 1
        assert sorts()


def test_the_cache_is_bounded_and_holds_nothing_of_the_callers(monkeypatch):
    for seed in range(message_passing._MOST_CACHED):
        aggregate(**graph(seed=seed))
    assert len(message_passing._cache) == message_passing._MOST_CACHED
    monkeypatch.setattr(message_passing, "_MOST_CACHED_BYTES", 1000)
    operands = graph()
    aggregate(**operands)
    assert 0 < sum(each.bytes for each in message_passing._cache) <= 1000
    watched = weakref.ref(operands.pop("source").untyped_storage())
    assert watched() is None


@pytest.mark.parametrize("name", ["source", "target"])
@pytest.mark.parametrize("shift", [-9, 9, 1 << 32])
def test_an_index_out_of_range_is_an_error_also_after_a_good_call(name, shift):
    operands = graph()
    aggregate(**operands)
    operands[name][11] += shift
    with pytest.raises(IndexError):
        aggregate(**operands)


def test_indices_that_were_in_range_for_more_rows_are_checked_again():
    operands = graph() | {"base": None}
    aggregate(**operands)
    for rows in (0, 2):
        with pytest.raises(IndexError):
            aggregate(**operands | {"rows": rows})


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": torch.ones(9, 5).double()},
        {"x": torch.ones(5, 9).t()},
        {"source": torch.zeros(29).long()},
        {"target": torch.zeros(30).short()},
        {"weight": torch.ones(30)},
        {"weight": torch.ones(1, 1)},
        {"weight": torch.ones(30, 2)},
        {"base": torch.ones(6, 5)},
    ],
)
def test_other_operands_are_refused(wrong):
    operands = graph() | wrong
    assert fits(*[*operands.values()][:4]) == ("base" in wrong)
    with pytest.raises(ValueError, match="fits|base"):
        aggregate(**operands)
