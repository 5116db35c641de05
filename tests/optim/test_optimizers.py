import copy
import itertools
import time

import pytest
import torch
from torch import nn

from nano_accel import ConfigError, optim, sparse

KINDS = [
    *(k for name, k in vars(torch.optim).items() if isinstance(k, type) and name != "Optimizer"),
    optim.Lion,
    optim.Lamb,
]
CASES = [(kind, {"momentum": 0.9} if kind is torch.optim.SGD else {}) for kind in KINDS] + [
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (torch.optim.Adam, {"amsgrad": True, "fused": True}),
    (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
]


def make(kind, **options):
    weight = nn.Parameter(torch.linspace(-1, 2, 6).view(2, 3))
    return weight, kind([weight], lr=0.1, **options)


def steps(weight, optimizer, count=3):
    def closure():
        optimizer.zero_grad()
        (loss := weight.cos().sum()).backward()
        if isinstance(optimizer, torch.optim.SparseAdam):
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(count):
        optimizer.step(closure)


@pytest.mark.parametrize(
    ("kind", "decay", "expected"),
    [
        (optim.Lion, 0.1, [[0.89, -2.08], [0.9811, -2.1592]]),
        (optim.Lamb, 0.01, [[0.841117, -2.157341], [0.758706, -2.373730]]),
    ],
)
def test_worked_steps(kind, decay, expected):
    weight, unused = nn.Parameter(torch.tensor([1.0, -2.0])), nn.Parameter(torch.ones(1))
    optimizer = kind([weight, unused], lr=0.1, weight_decay=decay)
    for gradient, values in zip([[0.5, 0.1], [-0.2, 0.3]], expected, strict=True):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        assert weight.tolist() == pytest.approx(values, abs=1e-6)
    assert unused == 1


def test_defaults():
    lion, lamb = (kind([torch.ones(1)]).defaults for kind in (optim.Lion, optim.Lamb))
    assert lion == {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0}
    assert lamb == {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0}


@pytest.mark.parametrize(
    ("start", "gradient", "end"),
    [(0.0, 1.0, -0.1 * 0.1 / 0.001**0.5), (50.0, 1.0, 49), (3.0, 0.0, 3)],
)
def test_lamb_s_ratio_is_capped_and_is_one_at_zero(start, gradient, end):
    weight = nn.Parameter(torch.tensor([start]))
    weight.grad = torch.tensor([gradient])
    optim.Lamb([weight], lr=0.1, eps=0).step()
    assert weight.item() == pytest.approx(end)


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": "1e-3"}, {"betas": (0.9, 1)}, {"betas": 1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError, match=f"Lion: {next(iter(options))}"):
        optim.Lion([torch.ones(1)], **options)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_preinitialize_makes_the_state_and_changes_no_result(kind, options):
    plain, early = make(kind, **options), make(kind, **options)
    optim.preinitialize(early[1])
    made = set(early[1].state[early[0]])
    assert made and early[0].grad is None and optim.global_step(early[1]) == 0
    for weight, optimizer in (plain, early):
        optimizer.param_groups[0]["lr"] = 0.05
        steps(weight, optimizer, 2)
        optim.preinitialize(optimizer)
        steps(weight, optimizer, 1)
    assert torch.equal(early[0], plain[0])
    assert made == set(plain[1].state[plain[0]]) or kind is torch.optim.LBFGS


def test_preinitialize_shows_progress_only_when_it_is_slow(capsys, monkeypatch):
    optim.preinitialize(torch.optim.Adam(nn.Linear(1, 1).parameters()))
    clock = itertools.count(time.time(), 2)
    assert not capsys.readouterr().err
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    optim.preinitialize(torch.optim.Adam(nn.Linear(1, 1).parameters()))
    assert "optimizer state" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_global_step_survives_a_state_dict(kind):
    weight, optimizer = make(kind)
    assert optim.global_step(optimizer) == 0
    steps(weight, optimizer)
    weight, resumed = make(kind)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optim.global_step(resumed) == 3
    steps(weight, resumed)
    assert (optim.global_step(optimizer), optim.global_step(resumed)) == (3, 6)


def test_a_count_that_was_never_kept_is_an_error():
    weight, optimizer = make(torch.optim.SGD, momentum=0.9)
    steps(weight, optimizer)
    with pytest.raises(ConfigError, match="keeps no count"):
        optim.global_step(optimizer)


def test_to_moves_the_state_and_leaves_the_counts():
    weight, optimizer = make(torch.optim.NAdam)
    steps(weight, optimizer)
    state = optimizer.state[weight]
    state["exp_avg"].requires_dense = True
    optim.to(optimizer, "meta", torch.bfloat16)
    moved = {name for name, t in state.items() if t.is_meta and t.dtype is torch.bfloat16}
    assert moved == {"exp_avg", "exp_avg_sq"} and state["exp_avg"].requires_dense
    assert optim.global_step(optimizer) == 3


def test_a_subclass_chooses_its_sparse_state_and_hears_of_loading():
    class Mine(optim.Lamb):
        def state_names_to_sparsify(self):
            return ["exp_avg"]

        def post_load_state_dict(self):
            self.visit_state(torch.ones_like)

        def step(self):
            super().step()

    layer = nn.Linear(4, 4, bias=False)
    optim.preinitialize(optimizer := Mine(layer.parameters()))
    optimizer.load_state_dict(optimizer.state_dict())
    sparse.Static(0.75).attach(layer, optimizer)
    assert [int(each.sum()) for each in optimizer.state[layer.weight].values()] == [4, 16]
    (clone := copy.deepcopy(optimizer)).step()
    assert (optim.global_step(optimizer), optim.global_step(clone)) == (0, 1)
