"""Random graphs, with views, changes in place, hooks and late reads, against plain."""

import functools
import os
import random

import forcing
import pytest
import torch
from random_graphs import RandomModel
from random_loops import meanwhile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nano_accel import accelerate
from nano_accel.capture import loop
from nano_accel.graph import engine, run

pytestmark = pytest.mark.usefixtures("kernels")
SEEDS = int(os.environ.get("RANDOM_GRAPHS", 400))


def exercise(model):
    r, found = random.Random(-model.seed), {}
    shape = r.choice([(3, 9, 8), (3, 9, 8), (2, 12, 16), (2, 4, 6, 6), (2, 16, 5, 4), (10, 8)])
    leaf = torch.randn(shape, requires_grad=r.random() < 0.7)
    x = model.nudged(leaf) * 1
    if len(shape) == 4 and r.random() < 0.2:
        x = x.contiguous(memory_format=torch.channels_last)
    pool, ending = (
        model(x),
        r.choice(["plain", "plain", "late", "late", "early", "changed", "twice"]),
    )
    model.names.append(ending)
    # With a loss of its own, the other values are only looked at.
    roots = pool.results or pool.values[-1:]
    if ending == "early":
        roots = [*roots, *pool.values]
    with meanwhile(r, model, pool, x):
        if ending == "changed":
            r.choice([x, *pool.values]).detach().mul_(0.5)
        loss = sum((each * torch.randn(each.shape)).sum() for each in roots)
    leaves = [each for each in (leaf, *pool.parameters) if each.requires_grad]
    try:
        with meanwhile(r, model, pool, x):
            if loss.requires_grad and ending == "twice":
                grads = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
                loss = loss + sum(each.square().sum() for each in grads if each is not None) / 10
            if loss.requires_grad:
                loss.backward()
    except RuntimeError as error:
        return {"error": "in place" if "inplace" in str(error) else str(error)}
    if ending == "late":
        for each in (*pool.parameters, x):
            each.data.add_(1)
    for name, tensors in vars(pool).items():
        if isinstance(tensors, list):
            tensors = (
                sorted(tensors, key=lambda t: (t.shape, t.abs().sum()))
                if name == "seen"
                else tensors
            )
            found |= {f"{name} {n}": each.detach() for n, each in enumerate(tensors)}
    learning = enumerate((*leaves, *pool.retained))
    found |= {f"gradient {n}": each.grad for n, each in learning if each.grad is not None}
    storages = [each.untyped_storage() for each in (x, *pool.values)]
    return found | {
        "operations": model.names,
        "aliases": [[a is b for a in storages] for b in storages],
        "strides": [
            [s for n, s in zip(v.shape, v.stride(), strict=True) if n > 1] for v in pool.values
        ],
        "learns": [each.requires_grad for each in pool.values],
        "draw": torch.rand(1).item(),
    }


def outcome(function, seed, nudge=0.0):
    torch.manual_seed(seed)
    return function(model := RandomModel(seed, nudge)), model.names


def size(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def compare(seed, fast, exercise=exercise):
    """Each tensor may differ by a small part of its own size, or by its own rounding noise.

    A sum that cancels, as the gradient of a bias before a norm does, is nothing but such noise. It
    is measured by running plain with weights and inputs that differ in their last bits.
    """
    (expected, names), (found, _) = outcome(exercise, seed), outcome(fast, seed)
    label = f"seed {seed}, {names}"
    assert found.get("error") == expected.get("error"), label
    assert found.keys() == expected.keys(), label
    nudged = functools.cache(lambda: [outcome(exercise, seed, n * 2e-7)[0] for n in range(1, 7)])
    for name, value in expected.items():
        if not isinstance(value, torch.Tensor):
            assert found[name] == value, f"{label}, {name}"
            continue
        limit = 1e-4 * size(value)
        if found[name].shape == value.shape and size(found[name] - value) > limit:
            noise = max(size(other.get(name, value) - value) for other in nudged())
            limit += 16 * noise or 2e-7  # constants can't be nudged, and are about 1
        message = lambda text, name=name: f"{label}, {name}: {text}"  # noqa: E731
        assert_close(found[name], value, atol=limit, rtol=0, equal_nan=True, msg=message)


def compare_all(seeds, fast, *more):
    """Gives the reports."""
    reports, failures = [], []
    for seed in seeds:
        try:
            compare(seed, fast, *more)
        except Exception as error:
            failures.append(f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
        reports.append(fast.report)
    assert not failures, "\n".join(failures)
    return reports


def test_a_small_gradient_that_is_wrong_is_noticed():
    def spoiled(model):
        found = exercise(model)
        gradients = [name for name in found if name.startswith("gradient")]
        name = min(gradients, key=lambda name: size(found[name]) or 1e9, default=None)
        spoils.append(name is not None and size(found[name]) > 1e-3)
        return found | ({name: found[name] * 1.01} if spoils[-1] else {})

    spoils, noticed = [], []
    for seed in range(30):
        try:
            compare(seed, spoiled)
        except AssertionError:
            noticed.append(seed)
    assert len(noticed) > 15 and noticed == [seed for seed in range(30) if spoils[seed]]


@pytest.mark.parametrize("part", range(4))
def test_a_random_graph_gives_plains_values_gradients_and_errors(part, monkeypatch):
    monkeypatch.setattr(engine, "_MACS_FOR_A_BYTE", 0)
    with forcing.forced("first"):
        reports = compare_all(range(part, SEEDS, 4), accelerate(exercise, disable="allocator"))
    used = {name for report in reports for name in (*report.operators, *report.uses)}
    assert used >= {"pointwise", "attention", "batch_norm", "convolution", "skipped_rows"}


class Checkpointed(RandomModel):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def only_the_loss(model):
    """As most loops do, so that a plan can take the backward pass too."""
    x = model.nudged(torch.randn(random.Random(model.seed).choice([(3, 9, 8), (10, 8)])))
    pool = model(x)
    loss = sum(each.tanh().sum() for each in (*pool.results, *pool.values, model.anchor))
    parameters, pool = pool.parameters, None
    try:
        loss.backward()
    except RuntimeError as error:
        return {"error": "in place" if "inplace" in str(error) else str(error)}
    gradients = {n: each.grad.clone() for n, each in enumerate(parameters) if each.grad is not None}
    return gradients | {"loss": loss.detach(), "draw": torch.rand(1).item()}


def three_times(model):
    turn = only_the_loss if model.seed % 4 < 2 else exercise
    return {f"{name} in turn {n}": each for n in range(3) for name, each in turn(model).items()}


@pytest.mark.parametrize("part", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_so_does_one_whose_steps_run_by_a_plan(part, monkeypatch):
    monkeypatch.setattr(loop, "_FIRST_WAIT", 0)
    fast = accelerate(three_times, disable="allocator")
    reports = compare_all(range(part, SEEDS, 2), fast, three_times)
    assert sum(report.uses.get("plans", 0) for report in reports) > SEEDS // 8


@pytest.mark.parametrize("function", [exercise, only_the_loss])
def test_so_does_one_that_runs_by_tapes_and_with_the_same_bits(function, monkeypatch):
    def again(model):
        found = [outcome(fast, model.seed)[0] for _ in range(2)]
        torch.manual_seed(model.seed)
        RandomModel(model.seed, 0.0)
        found.append(fast(model))
        for name, first in found[0].items():
            if isinstance(first, torch.Tensor) and "twice" not in model.names:
                assert_close([x[name] for x in found], [first] * 3, atol=0, rtol=0, equal_nan=True)
        again.report = fast.report
        return found[-1]

    monkeypatch.setattr(engine, "_MACS_FOR_A_BYTE", 0)
    monkeypatch.setattr(run, "_WAIT", 0)
    monkeypatch.setattr(run, "_WAIT_AMONG_MANY_SIZES", 0)
    fast = accelerate(function, disable="allocator")
    again.report = None
    with forcing.forced("first"):
        reports = compare_all(range(0, SEEDS, 3), again, function)
    assert sum("tapes" in report.uses for report in reports) > SEEDS // 40


def checkpointed(model):
    model.__class__ = Checkpointed
    return only_the_loss(model)


def test_so_does_one_that_is_checkpointed():
    fast = accelerate(checkpointed, disable="allocator")
    with forcing.forced("first"):
        reports = compare_all(range(0, SEEDS, 2), fast, checkpointed)
    assert sum(bool(report.operators) for report in reports) > SEEDS // 16


@pytest.mark.parametrize("part", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_so_does_one_that_workers_share(part, workers):
    fast = accelerate(exercise, num_processes=workers, disable=["allocator", "tuning"])
    with forcing.forced("first", workers):
        reports = compare_all(range(2 * workers + part, SEEDS, 8), fast)
    assert sum(calls.shared for each in reports for calls in each.models.values()) > SEEDS // 32
