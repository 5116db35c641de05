import copy

import operators
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.system import cpus, native_library
from nano_accel.system.patching import patched

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:dropout option"),
]


@settings(max_examples=120)
@given(
    data=st.data(),
    layers=st.integers(1, 2),
    sides=st.integers(1, 2),
    bias=st.booleans(),
    batch_first=st.booleans(),
)
def test_it_behaves_as_pytorchs(data, layers, sides, bias, batch_first):
    steps, count, inputs = (data.draw(st.integers(2, 5)) for _ in range(3))
    shapes = [(count, steps, inputs) if batch_first else (steps, count, inputs)]
    shapes += [(layers * sides, count, 16)] * 2
    for size in [inputs] * sides + [16 * sides] * sides * (layers - 1):
        shapes += [(64, size), (64, 16), *[(64,)] * 2 * bias]
    case = data.draw(operators.cases(shapes, through_data=(3, 4)))
    case.layouts = (*case.layouts[:3], *["contiguous"] * len(shapes))

    def run(x, state, cell, *weights):
        return torch.lstm(x, (state, cell), weights, bias, layers, 0, True, sides > 1, batch_first)

    operators.assert_as_pytorch(run, case, 1e-3)


@pytest.mark.parametrize("x", [torch.ones(3, 2, 4).double(), torch.ones(0, 2, 4)])
def test_a_bad_input_gets_pytorchs_error(x):
    given = [torch.ones(1, 2, 16)] * 2, [torch.ones(64, 4), torch.ones(64, 16)]
    operators.assert_same_error(torch.lstm, x, *given, False, 1, 0.0, True, False, False)


def ran_ours(function, *arguments):
    seen, call = set(), native_library.call
    with patched(native_library, "call", lambda *words: seen.add(words[0]) or call(*words)):
        return function(*arguments), "lstm_forward" in seen


def everything(model, x, *first):
    output, last = model(x, first or None)
    results, generator = (output, *last), torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=generator) for each in results]
    leaves = [each for each in (x, *first, *model.parameters()) if each.requires_grad]
    return *results, *torch.autograd.grad(results, leaves, seeds)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 9) | st.just(101), st.integers(1, 40)),
    width=st.sampled_from([16, 48]),
    layers=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {name: st.booleans() for name in ("bias", "batch_first", "bidirectional")}
        | {"dropout": st.sampled_from([0, 0.3])}
    ),
    frozen=st.sampled_from([None, "weight_ih_l0", "weight_hh_l0"]),
    threads=st.integers(1, 3),
    precision=st.sampled_from([None, "bf16"]),
)
def test_it_is_an_lstm(both, sizes, width, layers, options, frozen, threads, precision):
    torch.manual_seed(0)
    model, (steps, count, inputs) = nn.LSTM(sizes[2], width, layers, **options), sizes
    x = torch.randn(steps, count, inputs).transpose(0, int(options["batch_first"])).contiguous()
    if frozen:
        getattr(model, frozen).requires_grad_(False)
    shape = layers * (1 + options["bidirectional"]), count, width
    given = [x.requires_grad_(not frozen), *(torch.randn(shape).requires_grad_() for _ in range(2))]
    with patched(torch, "get_num_threads", lambda: threads):
        (plain, _), (found, ran) = both(ran_ours, everything, model, *given, precision=precision)
    assert ran
    for ours, theirs in zip(found, plain, strict=True):
        limit = (3e-2 if precision else 1e-5) * max(theirs.abs().max().item(), 1)
        assert_close(ours, theirs, atol=limit, rtol=0)
    if min(steps, count) > 1:
        assert [each.stride() for each in found[:3]] == [each.stride() for each in plain[:3]]


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_it_is_as_exact_as_float32_on_small_and_large_sums(scale):
    torch.manual_seed(0)
    model, x = nn.LSTM(1, 16, bias=False), torch.randn(1, 500, 1) * scale
    exact = copy.deepcopy(model).double()(x.double())[0]
    assert_close(accelerate(lambda m: m(x)[0])(model), exact.float(), rtol=3e-5, atol=1e-30)


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [*model.parameters()])


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x)[1][1], x, vectorize=True)


def twice(model, x):
    loss = model(x)[0].square().sum()
    return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("function", [penalty, jacobian, twice])
def test_every_way_of_differentiating_works(function):
    torch.manual_seed(0)
    model, x = nn.LSTM(3, 16, 2, bidirectional=True), torch.randn(4, 2, 3, requires_grad=True)
    found, ran = ran_ours(accelerate(function), model, x)
    assert ran
    assert_close(found, function(model.double(), x.double()), atol=1e-5, rtol=0, check_dtype=False)


@pytest.mark.usefixtures("every_pass_applies")
def test_a_nan_stays_in_its_sequence(both):
    x = torch.randn(3, 5, 4)
    x[1, 4, 0] = torch.nan
    assert_close(*both(lambda model: model(x), nn.LSTM(4, 16)), equal_nan=True)


@pytest.mark.usefixtures("every_pass_applies")
def test_timing_it_draws_no_numbers(both, monkeypatch):
    monkeypatch.setattr(Tuner, "choose", lambda _, key, implementations, measure: measure())
    model, x = nn.LSTM(4, 16, 2, dropout=0.5), torch.randn(3, 5, 4)
    assert_close(*both(everything, model, x), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_without_native_bf16_it_is_the_only_way(monkeypatch):
    monkeypatch.setattr(cpus, "has_native", lambda dtype: False)
    fast = accelerate(everything, precision="bf16", disable=["tuning"])
    assert ran_ours(fast, nn.LSTM(4, 16), torch.randn(3, 5, 4))[1]


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({"hidden_size": 32, "proj_size": 16}, torch.ones(3, 2, 4)),
        ({"hidden_size": 10}, torch.ones(3, 2, 4)),
        ({"hidden_size": 16}, torch.ones(3, 0, 4)),
        ({"hidden_size": 16}, pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])),
    ],
    ids=["projection", "narrow", "empty", "packed"],
)
def test_other_lstms_are_left_to_pytorch(both, options, x):
    plain, (found, ran) = both(ran_ours, lambda model: model(x)[1], nn.LSTM(4, **options))
    assert not ran
    assert_close(found, plain[0])
