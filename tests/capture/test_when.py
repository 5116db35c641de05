"""Which steps get a plan, and that this does not depend on what the process has seen."""

import pytest
import torch
from torch import nn

from nano_accel import accelerate, checkpoint
from nano_accel.capture import learning, steps


@pytest.fixture(autouse=True)
def plans_at_once(kernels):
    """The product's own settings hold here."""
    assert steps._FIRST_WAIT == 32 and learning._NODES_FOR_AN_OPERATOR


def make(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), *middle, nn.Linear(32, 2))
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer, count, scale=lambda step: 1):
    for step in range(count):
        optimizer.zero_grad()
        (model(torch.randn(16, 8)).square().mean() * scale(step)).backward()
        optimizer.step()
    return [*model.parameters()]


def test_a_run_has_the_same_bits_again_in_single_steps_and_when_resumed(tmp_path):
    fast = accelerate(train)
    first = fast(*make(), 50)
    assert fast.report.uses["plans"] == 50 - 32
    objects = make()
    others = [[fast(*objects, 1) for _ in range(50)][-1]]
    model, optimizer = make()
    fast(model, optimizer, 40)
    checkpoint.save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    model, optimizer = make()
    checkpoint.load(tmp_path / "run.pt", model=model, optimizer=optimizer)
    others.append(fast(model, optimizer, 10))
    for each in others:
        torch.testing.assert_close(each, first, atol=0, rtol=0)


def test_steps_that_never_repeat_are_tried_ever_less_often(monkeypatch):
    made, make_one = [], learning.Learner.__init__
    monkeypatch.setattr(learning.Learner, "__init__", lambda own: made.append(1) or make_one(own))
    accelerate(train)(*make(), 800, lambda step: 1 + step / 1000)
    assert 1 < len(made) <= 3


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda x: x.sort().values, "can't hold sort"),
        (lambda x: x.repeat(1000, 1)[:16], "too large"),
        (lambda x: x.double().float(), "float32"),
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
