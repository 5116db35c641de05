import copy
import math
import random

import numpy as np
import oracle
import pytest
import torch
from torch import nn
from zoo import layers
from zoo.parts import batches, fit, mlp

from nano_accel import ConfigError, accelerate, compare

EPOCHS = 0


@pytest.mark.parametrize("flags", [{}, {"num_processes": 2}, {"precision": 64}], ids=str)
def test_it_prints_both_answers_and_leaves_the_objects_as_they_were(capsys, flags):
    with oracle.seeded(torch.float32):
        function, *args = layers.residual_network()
        function(*args)  # so that there are gradients and state
        before, states = (
            copy.deepcopy(oracle.flatten(args)),
            (torch.get_rng_state(), random.getstate()),
        )
        found = compare(function, *args, steps=2, **flags)
    oracle.assert_same(copy.deepcopy(oracle.flatten(args)), before, 0)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert found.steps == found.report.steps == 2 and found.ratio > 0
    assert found.difference < 1e-3 and found.gradient_difference < 1e-4
    printed = capsys.readouterr().out
    assert f"{found.ratio:.2f} times as fast" in printed and f"{found.difference:.1e}" in printed


def test_it_shows_a_real_difference_and_leaves_no_mask():
    model = mlp()
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    found = compare(accelerate(fit, sparsity=0.5), model, optimizer, batches())
    assert found.difference > 0.05 and "sparsity" in found.report.applied
    oracle.assert_same(model, before, 0)
    assert not optimizer.state and not hasattr(optimizer, "_sparsity_links")


def test_an_endless_loop_over_globals_and_a_closure_is_stopped_and_undone(tmp_path):
    model, losses, seen = mlp(), [], np.zeros(1)
    before = copy.deepcopy(model)

    def train():
        global EPOCHS
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        while True:
            EPOCHS, seen[0] = EPOCHS + 1, 1
            losses.append(fit(model, optimizer, batches()))

    assert compare(train).steps == 10
    assert (EPOCHS, losses, seen[0]) == (0, [], 0)
    oracle.assert_same(model, before, 0)
    assert (tmp_path / "log").read_text() == "xxxx"


@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_without_steps_it_compares_what_is_returned():
    found = compare(lambda m, x: m(x).detach(), nn.Linear(8, 8), torch.ones(8), precision="bf16")
    assert (found.steps, found.gradient_difference) == (0, None) and 0 < found.difference < 0.1


def test_an_error_passes_and_nothing_is_changed():
    def failing(model):
        model.weight.data.zero_()
        raise KeyError

    with pytest.raises(KeyError):
        compare(failing, model := nn.Linear(2, 2))
    assert model.weight.all()


@pytest.mark.parametrize("wrong", [{"steps": 0}, {"precison": 32}])
def test_bad_settings_are_refused_before_anything_runs(wrong):
    with pytest.raises(ConfigError):
        compare(pytest.fail, **wrong)


def by_hand(passes_a_step=1):
    model = mlp()
    weights, (x, _) = [*model.parameters()], next(iter(batches()))
    for _ in range(50):
        model.zero_grad()
        for _ in range(passes_a_step):
            model(x).square().mean().backward()
        for weight in weights:
            weight.data -= 0.1 * weight.grad


def with_an_optimizer_for_each_weight():
    model, (x, _) = mlp(), next(iter(batches()))
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in model.parameters()]
    for _ in range(50):
        model.zero_grad()
        model(x).square().mean().backward()
        random.SystemRandom().shuffle(optimizers)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.filterwarnings("ignore:This CPU has no native", "ignore:Nothing in this call")
@pytest.mark.parametrize("steps", [1, 4, 40])
@pytest.mark.parametrize("call", [(by_hand,), (by_hand, 3), (with_an_optimizer_for_each_weight,)])
def test_it_finds_the_steps_and_the_weights_of_any_loop(call, steps):
    same, other = (compare(*call, steps=steps, precision=each) for each in (None, "bf16"))
    assert same.steps == other.steps == steps
    assert same.difference < 1e-5 < other.difference < 0.1
    assert same.gradient_difference < 1e-5 < other.gradient_difference < 0.1


@pytest.mark.filterwarnings("ignore:Nothing in this call")
@pytest.mark.parametrize("function", [by_hand, with_an_optimizer_for_each_weight])
def test_the_report_counts_the_steps_of_any_loop(function):
    (fast := accelerate(function))()
    assert fast.report.steps == 50


@pytest.mark.filterwarnings("ignore:Nothing in this call")
def test_it_says_when_it_has_compared_nothing():
    found = compare(lambda: None)
    assert math.isnan(found.difference) and "nothing was compared" in str(found)
    found.seconds = 2.0
    assert "takes 2.00 s" in str(found)
