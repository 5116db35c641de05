import sys

import forcing
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.system import usercode

pytestmark = pytest.mark.usefixtures("every_pass_applies")


def options(kind, **choices):
    common = {"weight_decay": [0, 0.1], "maximize": [False, True]}
    values = {name: st.sampled_from(each) for name, each in (common | choices).items()}
    return st.tuples(st.just(kind), st.fixed_dictionaries(values))


OPTIMIZERS = st.one_of(
    options(optim.Adam, amsgrad=[False, True], betas=[(0.9, 0.999), (0.0, 0.3)]),
    options(optim.AdamW, amsgrad=[False, True], eps=[1e-8, 0.1]),
    options(optim.SGD, momentum=[0, 0.9], dampening=[0, 0.3]),
    options(optim.SGD, momentum=[0.9], nesterov=[True]),
    options(optim.RMSprop, momentum=[0, 0.9], centered=[False, True], eps=[0.1]),
    options(optim.Adagrad, lr_decay=[0, 0.1], initial_accumulator_value=[0, 0.5]),
)
SCHEDULES = {
    "step": lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 2, 0.3),
    "cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, 10, cycle_momentum=isinstance(optimizer, optim.Adam)
    ),
}
LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
layouts = st.sampled_from(list(LAYOUTS))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    recipe=OPTIMIZERS,
    schedule=st.sampled_from(list(SCHEDULES)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=st.just(("dense", "dense")) | st.tuples(layouts, layouts),
    late=st.integers(0, 6),
)
def test_steps_and_state_are_plain(both, recipe, schedule, dtype, layout, late):
    def function():
        first = nn.Parameter(LAYOUTS[layout[0]](torch.randn(2, 3, 3, 5, dtype=dtype)))
        second = nn.Parameter(torch.randn(7, dtype=dtype))
        optimizer = recipe[0]([first, second], lr=0.1, **recipe[1])
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(6):
            first.grad = LAYOUTS[layout[1]](torch.randn(first.shape, dtype=dtype))
            second.grad = torch.randn_like(second) if step >= late else None
            optimizer.step()
            scheduler.step()
            if step == 3:
                optimizer.load_state_dict(optimizer.state_dict())
        return [first, second, first.grad], optimizer.state_dict()

    (plain, plain_state), (fast, fast_state) = both(function)
    error = 1e-5 if dtype is torch.float32 else 1e-12
    assert_close((fast, fast_state["state"]), (plain, plain_state["state"]), atol=error, rtol=error)
    assert fast_state["param_groups"] == plain_state["param_groups"]


def fused_kernels(kind, prepare=lambda optimizer: None, **options):
    model = nn.Linear(2, 2)
    optimizer = kind(model.parameters(), lr=0.1, **options)
    prepare(optimizer)

    @accelerate
    def train():
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    with torch.autograd.profiler.profile() as profile, forcing.native_calls() as ours:
        train()
    return 3 * any(name.endswith("_step") for name in ours) + sum(
        event.name.startswith("aten::_fused") for event in profile.function_events
    )


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad])
def test_the_fused_kernel_really_runs(kind):
    assert fused_kernels(kind) >= 2


@pytest.mark.parametrize("choice", [{"fused": False}, {"foreach": False}, {"foreach": True}])
def test_the_users_own_choice_is_kept(choice):
    assert fused_kernels(optim.Adam, **choice) == 0


def transpose_the_gradient(weight, optimizer):
    weight.grad = weight.grad.mT.contiguous().mT


def reshape(weight, optimizer):
    for each in (weight, *optimizer.state[weight].values()):
        each.data = each.data.repeat(2, 1) if each.dim() else each.data
    weight.grad = torch.randn_like(weight)


def replace_the_state(weight, optimizer):
    optimizer.state[weight] = {name: 2 * each for name, each in optimizer.state[weight].items()}


def tie(weight, optimizer):
    optimizer.param_groups[0]["params"][1].data = weight.data


def change_the_momentum(weight, optimizer):
    optimizer.param_groups[0]["momentum"] = 0


CHANGES = [transpose_the_gradient, reshape, replace_the_state, tie, change_the_momentum]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD, optim.RMSprop])
def test_a_change_between_steps_is_noticed(both, kind, change):
    def function(*weights):
        optimizer = kind(weights, 0.1, **({} if kind is optim.Adam else {"momentum": 0.5}))
        for step in range(6):
            for each in weights:
                each.grad = torch.randn_like(each)
            if step == 3:
                change(weights[0], optimizer)
            optimizer.step()
        return weights, optimizer.state_dict()["state"]

    assert_close(*both(function, nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3))))


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop])
def test_our_python_calls_in_a_step_do_not_grow_with_the_parameters(kind):
    @accelerate
    def calls(count):
        weights = [nn.Parameter(torch.ones(3)) for _ in range(count)]
        optimizer, seen = kind(weights, 0.1), []
        for step in range(4):
            for each in weights:
                each.grad = torch.ones(3)
            if step == 3:
                sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame))
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        sys.setprofile(None)
        return sum(each.f_code.co_filename.startswith(usercode.PACKAGE) for each in seen)

    assert 0 < calls(2) == calls(50)


def test_a_group_that_stops_fitting_is_stepped_once_and_so_are_the_others(both):
    def function(*weights):
        optimizer = optim.Adam([{"params": [each]} for each in weights], 0.1)
        for step in range(6):
            optimizer.param_groups[1]["maximize"] = step == 3
            for each in weights:
                each.grad = torch.randn_like(each)
            optimizer.step()
        return weights, optimizer.state_dict()["state"], len(optimizer.param_groups)

    assert_close(*both(function, *(nn.Parameter(torch.ones(3)) for _ in range(3))))


def test_hooks_that_come_late_see_every_later_step_and_a_scheduler_keeps_nothing_of_ours():
    @accelerate
    def function(optimizer):
        for step in range(9):
            weight.grad = torch.ones(3)
            optimizer.step()
            if step == 2:
                handle = register_optimizer_step_post_hook(lambda *_: seen.append(0))
            if step == 4:
                handle.remove()
            if step == 6:
                optimizer.register_step_pre_hook(lambda *_: seen.append(1))
        optim.lr_scheduler.StepLR(optimizer, 1)

    seen, weight = [], nn.Parameter(torch.ones(3))
    function(optimizer := optim.SGD([weight], 0.1))
    assert seen == [0, 0, 1, 1] and function.report.steps == function.report.uses["fused"] == 9
    assert optimizer.step.__wrapped__ is optim.SGD.step


def test_a_step_hook_that_replaces_a_gradient_gives_the_plain_step(both):
    def function(weight):
        def replace(optimizer, args, kwargs):
            weight.grad = torch.randn(3, 3).t()

        optimizer = optim.SGD([weight], lr=1)
        optimizer.register_step_pre_hook(replace)
        weight.grad = torch.zeros(3, 3)
        optimizer.step()
        return weight

    assert_close(*both(function, nn.Parameter(torch.zeros(3, 3))))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_sparse_gradients_give_the_plain_step(both, kind):
    def function(model):
        optimizer = kind(model.parameters(), lr=0.1)
        for row in range(3):
            optimizer.step()
            optimizer.zero_grad()
            model(torch.tensor([row])).sum().backward()
        return model.weight

    assert_close(*both(function, nn.Embedding(4, 2, sparse=True)))


def test_the_report_names_an_optimizer_with_no_fused_kernel():
    fast = accelerate(lambda optimizer: optimizer.step())
    fast(optim.Adadelta(nn.Linear(1, 1).parameters()))
    assert "Adadelta" in fast.report.skipped["fused"]


FUSED = [
    (torch.optim.Adam, {}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.RMSprop, {"eps": 0.1}),
    (torch.optim.Adagrad, {}),
]


@pytest.mark.parametrize("width", [64, 640])
@pytest.mark.parametrize("saved", ["weight", "state"])
@pytest.mark.parametrize(("kind", "options"), FUSED)
def test_a_step_between_forward_and_backward_raises_as_in_plain(kind, options, saved, width):
    def function(layer, optimizer):
        x = torch.randn(width, width, requires_grad=True)
        layer(x).sum().backward()
        optimizer.step()
        state = [*optimizer.state[layer.weight].values()][-1]
        loss = (layer(x) if saved == "weight" else x * state).sum()
        optimizer.step()
        loss.backward()

    for each in (function, accelerate(function)):
        layer = nn.Linear(width, width)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            each(layer, kind(layer.parameters(), **options))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("width", [64, 640])
@pytest.mark.parametrize("tie", ["listed twice", "overlapping"])
@pytest.mark.parametrize(("kind", "options"), FUSED)
def test_a_tied_parameter_is_stepped_twice(both, kind, options, tie, width):
    def function(layer):
        tied = layer.weight if tie == "listed twice" else nn.Parameter(layer.weight.data[9:])
        optimizer = kind([layer.weight, tied], 0.01, weight_decay=0.5, **options)
        for _ in range(4):
            layer.weight.grad, tied.grad = map(torch.randn_like, (layer.weight, tied))
            optimizer.step()
        return layer.weight

    torch.testing.assert_close(*both(function, nn.Linear(width, width)), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_a_step_with_a_closure_is_fused_and_gives_its_loss(both, kind):
    def function(layer):
        def closure():
            optimizer.zero_grad()
            calls.append(loss := layer(torch.randn(4, 8)).square().sum())
            loss.backward()
            return loss

        optimizer, calls = kind(layer.parameters(), lr=0.01), []
        assert [optimizer.step(closure=closure) for _ in range(3)] == calls
        return layer.weight, calls

    assert_close(*both(function, nn.Linear(8, 8)))
    fast = accelerate(function)
    fast(nn.Linear(8, 8))
    assert fast.report.uses["fused"] == 3
