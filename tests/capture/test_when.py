"""Which steps get a plan, and that this does not depend on what the process has seen."""

import numpy as np
import pytest
import torch
from torch import nn

from nano_accel import accelerate, checkpoint
from nano_accel.capture import learning, loop


@pytest.fixture(autouse=True)
def plans_at_once(kernels, monkeypatch):
    """The product's own settings hold here, but a plan always measures faster."""
    assert loop._FIRST_WAIT == 16
    monkeypatch.setattr(loop.Loop, "_faster", lambda _: loop.PLAN)


def make(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), *middle, nn.Linear(32, 2))
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer, count, change=lambda step, loss: loss):
    for step in range(count):
        optimizer.zero_grad()
        change(step, model(torch.randn(16, 8)).square().mean()).backward()
        optimizer.step()
    return [*model.parameters()]


def train_a_part(model, optimizer, count):
    return train(model[0], optimizer, count)


@pytest.mark.parametrize("function", [train, train_a_part])
def test_a_run_has_the_same_bits_again_in_single_steps_and_when_resumed(function, tmp_path):
    fast = accelerate(function)
    first = fast(*make(), 50)
    assert fast.report.uses["plans"] == 50 - 16
    objects = make()
    others = [[fast(*objects, 1) for _ in range(50)][-1]]
    model, optimizer = make()
    fast(model, optimizer, 40)
    checkpoint.save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    model, optimizer = make()
    checkpoint.load(tmp_path / "run.pt", model=model, optimizer=optimizer)
    others.append(fast(model, optimizer, 10))
    assert fast.report.uses["plans"] == 10
    for each in others:
        torch.testing.assert_close(each, first, atol=0, rtol=0)


def test_steps_that_never_repeat_are_tried_ever_less_often(monkeypatch):
    made = count_learners(monkeypatch)
    accelerate(train)(*make(), 800, lambda step, loss: loss ** (1 + step / 1000))
    assert 3 < len(made) <= 9


def count_learners(monkeypatch):
    made, make_one = [], learning.Learner.__init__
    monkeypatch.setattr(learning.Learner, "__init__", lambda *a: made.append(1) or make_one(*a))
    return made


def anneal(step, loss):
    share = np.cos(step / 100) / 2
    return (share - loss * (1 - share)).clamp(min=-5 - share, max=share) / (step + 1) + step


def alternate(step, loss):
    return loss.sqrt() if step % 3 else loss


@pytest.mark.parametrize(("change", "learners"), [(anneal, 1), (alternate, 2)])
def test_new_numbers_and_other_branches_keep_the_plan(change, learners, monkeypatch):
    made, fast = count_learners(monkeypatch), accelerate(train)
    torch.testing.assert_close(fast(*make(), 60, change), train(*make(), 60, change))
    assert (fast.report.uses["plans"], len(made)) == (60 - 16, learners)


def test_a_rare_step_that_no_plan_can_hold_does_not_end_the_plan():
    def change(step, loss):
        return loss.cumprod(0) if step % 40 == 39 else loss

    fast = accelerate(train)
    torch.testing.assert_close(fast(*make(), 200, change), train(*make(), 200, change))
    assert fast.report.uses["plans"] == 200 - 16 - 5


def test_a_plan_that_measures_slower_is_dropped_at_the_same_step_in_every_run(monkeypatch):
    monkeypatch.setattr(loop.Loop, "_faster", lambda _: loop.NO_PLAN)
    fast, runs = accelerate(train), []
    for _ in range(2):
        runs.append(fast(*make(nn.Tanh(), nn.Sigmoid(), nn.Tanh()), 40))
        assert fast.report.uses["plans"] == loop._TRIAL
        assert loop.NO_PLAN in fast.report.tuned.values()
        monkeypatch.setattr(loop.Loop, "_faster", None)  # the choice is in the cache now
    torch.testing.assert_close(*runs, atol=0, rtol=0)


def factorise(steps, then=lambda: None):
    torch.manual_seed(0)
    left, right = (nn.Parameter(torch.randn(12, 3)) for _ in range(2))
    optimizer, target = torch.optim.Adam([left, right], 0.01), torch.randn(12, 12)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.MSELoss()(left @ right.T, target).backward()
        optimizer.step()
    optimizer.zero_grad()
    return left, right, then()


def test_a_loop_that_calls_no_model_gets_a_plan_from_zero_grad_on():
    fast, then = accelerate(factorise), lambda: train(*make(), 20)
    torch.testing.assert_close(fast(40, then), factorise(40, then))
    assert fast.report.uses["plans"] == (40 - 16) + (20 - 16)


def test_so_does_a_model_in_eval_and_a_closure_of_lbfgs():
    def fit(model, _):
        x, optimizer = torch.randn(16, 8), torch.optim.LBFGS(model.parameters(), 0.1, max_iter=24)

        def closure():
            optimizer.zero_grad()
            (loss := (model.eval()(x) - 1).square().mean()).backward()
            return loss

        optimizer.step(closure)
        return model(x)

    fast = accelerate(fit)
    torch.testing.assert_close(fast(*make()), fit(*make()), atol=1e-3, rtol=0)
    assert fast.report.uses["plans"] == 24 - 16


@pytest.mark.parametrize("wrap", ["module", "function"])
def test_compiled_code_never_meets_a_plan(wrap):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, (model, optimizer) = [], make()
    weight = model[0].weight
    own = model if wrap == "module" else lambda x: (x @ weight.T).tanh()
    fast = accelerate(train)
    fast(torch.compile(model, backend=backend), optimizer, 1)
    compiled = torch.compile(own, backend=backend)
    compiled.parameters = model.parameters
    fast(compiled, optimizer, 2)
    before = len(graphs)
    fast(compiled, optimizer, 40)
    assert len(graphs) == before and "plans" not in fast.report.uses


def test_the_plans_for_many_sizes_share_one_budget(monkeypatch):
    def function(model, _):
        for _ in range(3 * 16 + 2):
            for rows in (1000, 1001, 1002):
                model(torch.ones(rows, 8)).sum().backward()

    monkeypatch.setattr(loop, "_MOST_BYTES", 600_000)  # each size needs 264,000
    fast = accelerate(function, disable=["tuning"])
    fast(*make())
    assert fast.report.uses["plans"] == (2 * 16 + 2) + (16 + 2)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda x: x.cumprod(1), "can't hold cumprod"),
        (lambda x: x.repeat(3000, 1)[:16], "too large"),
        (lambda x: torch.fft.fft(x).real, "unusual kind"),
    ],
)
def test_the_report_says_why_a_step_has_no_plan(middle, reason):
    fast = accelerate(train)
    fast(*make(Through(middle)), 40)
    assert reason in fast.report.skipped["plans"]


@pytest.mark.parametrize(
    "flags", [{"disable": ["graph"]}, {"sparsity": 0.5}, {"precision": 32}], ids=str
)
def test_it_gives_way_to_flags(flags):
    fast = accelerate(train, **flags)
    fast(*make(), 40)
    assert "plans" in fast.report.skipped
