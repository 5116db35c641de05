import copy

import forcing
import operators
import pytest
import test_rounding
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.ops import gru
from nano_accel.system import cpus, pytree
from nano_accel.system.patching import patched

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:dropout option"),
]


KINDS = nn.LSTM, nn.GRU
each_kind = pytest.mark.parametrize("kind", KINDS)


class Functional(nn.Module):
    """The torch function of `kind`, in a model for which its pass applies."""

    def __init__(self, kind, *options, batch_sizes=None):
        super().__init__()
        self.unused, self.options = kind(1, 1), options
        self.sizes = [torch.tensor(batch_sizes)] if batch_sizes else []

    def forward(self, x, *others):
        if isinstance(self.unused, nn.GRU):
            return torch.gru(x, *self.sizes, others[0], others[1:], *self.options)
        return torch.lstm(x, *self.sizes, others[:2], others[2:], *self.options)


@each_kind
@settings(max_examples=70)
@given(
    data=st.data(),
    layers=st.integers(1, 2),
    sides=st.integers(1, 2),
    bias=st.booleans(),
    form=st.sampled_from(["steps first", "batch first", "packed"]),
)
def test_it_behaves_as_pytorchs(kind, data, layers, sides, bias, form):
    steps, count, inputs, width = (data.draw(st.integers(2, 5)) for _ in range(4))
    options, (gates, states) = (
        (bias, layers, 0, True, sides > 1),
        (4, 2) if kind is nn.LSTM else (3, 1),
    )
    if form == "packed":
        sizes = [max(count - step, 1) for step in range(steps)]
        run, shapes = Functional(kind, *options, batch_sizes=sizes), [(sum(sizes), inputs)]
    else:
        run = Functional(kind, *options, form == "batch first")
        shapes = [(count, steps, inputs) if form == "batch first" else (steps, count, inputs)]
    shapes += [(layers * sides, count, width)] * states
    for size in [inputs] * sides + [width * sides] * sides * (layers - 1):
        shapes += [(gates * width, size), (gates * width, width), *[(gates * width,)] * 2 * bias]
    case = data.draw(operators.cases(shapes, through_data=(1 + states, 2 + states)))
    case.layouts = (*case.layouts[: 1 + states], *["contiguous"] * len(shapes))
    operators.assert_as_pytorch(run, case, 1e-3)


@pytest.mark.parametrize("x", [torch.ones(3, 2, 4).double(), torch.ones(0, 2, 4)])
@pytest.mark.parametrize(("kind", "gates", "states"), [(nn.LSTM, 4, 2), (nn.GRU, 3, 1)])
def test_a_bad_input_gets_pytorchs_error(x, kind, gates, states):
    given = *[torch.ones(1, 2, 16)] * states, torch.ones(gates * 16, 4), torch.ones(gates * 16, 16)
    operators.assert_same_error(Functional(kind, False, 1, 0.0, True, False, False), x, *given)


@pytest.mark.parametrize("sizes", [[2, 2, 2], [2, 1, 2], [3, 2], [2, 2, 1, 0], [2, 4, -1]])
def test_batch_sizes_that_do_not_describe_the_rows_never_reach_the_kernel(sizes):
    weights = [torch.ones(9, 4), torch.ones(9, 3)]
    rest = torch.ones(1, 2, 3), weights, False, 1, 0.0, True, False
    assert gru.candidates(torch.ones(5, 4), torch.tensor([2, 2, 1]), *rest)
    assert gru.candidates(torch.ones(5, 4), torch.tensor(sizes), *rest) is None


def ran_ours(function, *arguments):
    with forcing.native_calls() as seen:
        return function(*arguments), bool(seen & {"lstm_forward", "gru_forward"})


def everything(model, x, lengths=None, *first):
    given = x
    if lengths is not None:
        given = pack_padded_sequence(x, lengths, model.batch_first, enforce_sorted=False)
    output, last = model(given, first[0] if len(first) == 1 else first or None)
    results = output if lengths is None else output.data, *pytree.tensors(last)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=generator) for each in results]
    leaves = [each for each in (x, *first, *model.parameters()) if each.requires_grad]
    return *results, *torch.autograd.grad(results, leaves, seeds)


@pytest.mark.usefixtures("every_pass_applies")
@each_kind
@settings(max_examples=50)
@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 9) | st.just(101), st.integers(1, 40)),
    width=st.sampled_from([1, 7, 16, 21, 48]),
    layers=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {name: st.booleans() for name in ("bias", "batch_first", "bidirectional")}
        | {"dropout": st.sampled_from([0, 0.3])}
    ),
    frozen=st.sampled_from([None, "weight_ih_l0", "weight_hh_l0"]),
    threads=st.sampled_from([1, 2, 3, 64]),
    way=st.sampled_from([None, "bf16", "packed"]),
)
def test_it_is_the_layer(both, kind, sizes, width, layers, options, frozen, threads, way):
    torch.manual_seed(0)
    model, (steps, count, inputs) = kind(sizes[2], width, layers, **options), sizes
    x = torch.randn(steps, count, inputs).transpose(0, int(options["batch_first"])).contiguous()
    if frozen:
        getattr(model, frozen).requires_grad_(False)
    shape = layers * (1 + options["bidirectional"]), count, width
    first = [torch.randn(shape).requires_grad_() for _ in range(1 + (kind is nn.LSTM))]
    lengths = torch.randint(1, steps + 1, (count,)) if way == "packed" else None
    given, precision = (
        (x.requires_grad_(not frozen), lengths, *first),
        "bf16" if way == "bf16" else None,
    )
    with patched(torch, "get_num_threads", lambda: threads):
        (plain, _), (found, ran) = both(ran_ours, everything, model, *given, precision=precision)
    assert ran
    for ours, theirs in zip(found, plain, strict=True):
        limit = (3e-2 if precision else 1e-5) * max(theirs.abs().max().item(), 1)
        assert_close(ours, theirs, atol=limit, rtol=0)
    if min(steps, count, width) > 1:
        for ours, theirs in zip(found[: 1 + len(first)], plain, strict=False):
            assert ours.stride() == theirs.stride()


@pytest.mark.usefixtures("every_pass_applies")
@each_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_without_a_gradient(both, kind, mode):
    def infer(model, x):
        with mode():
            return model.eval()(x)

    model = kind(4, 10, 2, bidirectional=True, dropout=0.5)
    (plain, _), (found, ran) = both(ran_ours, infer, model, torch.randn(6, 4))
    assert ran
    assert_close(found, plain)


@pytest.mark.usefixtures("every_pass_applies")
def test_under_autocast_a_gru_keeps_plains_dtypes(both):
    def lowered(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return everything(model, x)

    for x in (torch.randn(5, 3, 4), torch.randn(5, 3, 4).bfloat16()):
        (plain, _), (found, ran) = both(ran_ours, lowered, nn.GRU(4, 10, 2), x)
        assert ran
        assert_close(found, plain, atol=0.1, rtol=0.03)


@pytest.mark.parametrize(("width", "shape"), [(64, (56, 32, 8)), (10, (20, 1, 8))])
@each_kind
def test_it_rounds_at_most_four_times_as_much(kind, width, shape):
    def build():
        return test_rounding.Wrapped(lambda x, layer: layer(x)[0], kind(8, width, 2))

    plain, ours = test_rounding.errors(build, shape, "first")
    assert (ours <= 4 * plain).all(), (ours, plain)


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
    return torch.autograd.functional.jacobian(lambda x: model(x)[1][-1], x, vectorize=True)


def twice(model, x):
    loss = model(x)[0].square().sum()
    return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("function", [penalty, jacobian, twice])
@each_kind
def test_every_way_of_differentiating_works(kind, function):
    torch.manual_seed(0)
    model, x = kind(3, 16, 2, bidirectional=True), torch.randn(4, 2, 3, requires_grad=True)
    found, ran = ran_ours(accelerate(function), model, x)
    assert ran
    assert_close(found, function(model.double(), x.double()), atol=1e-5, rtol=0, check_dtype=False)


@pytest.mark.usefixtures("every_pass_applies")
@each_kind
def test_a_nan_stays_in_its_sequence(both, kind):
    x = torch.randn(3, 5, 4)
    x[1, 4, 0] = torch.nan
    assert_close(*both(lambda model: model(x), kind(4, 13)), equal_nan=True)


@pytest.mark.usefixtures("every_pass_applies")
@each_kind
def test_timing_it_draws_no_numbers(both, kind, monkeypatch):
    monkeypatch.setattr(Tuner, "choose", lambda _, key, implementations, measure: measure())
    model, x = kind(4, 16, 2, dropout=0.5), torch.randn(3, 5, 4)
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
        ({"hidden_size": 16}, torch.ones(3, 0, 4)),
    ],
    ids=["projection", "empty"],
)
def test_other_lstms_are_left_to_pytorch(both, options, x):
    plain, (found, ran) = both(ran_ours, lambda model: model(x)[1], nn.LSTM(4, **options))
    assert not ran
    assert_close(found, plain[0])
