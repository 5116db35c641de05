"""Adam skips the idle rows of a sharded table, and must notice whatever wakes one."""

import contextlib
import copy
import functools

import oracle
import pytest
import torch
from every_worker import check, in_workers, own
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from nano_accel.hooks.chain import Order
from nano_accel.ops import adam
from nano_accel.ops.adam import IdleRows
from nano_accel.passes import Pass
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="no native library")
ROWS, WIDTH = 7000, 40  # enough weights for our own Adam; a row may lie in two blocks


@settings(max_examples=30)
@given(
    width=st.sampled_from([1, 3, 40, 64, 65, 200]),
    steps=st.lists(
        st.tuples(st.lists(st.integers(0, 49), max_size=3), st.sampled_from([0, 0, 0, 0.1])),
        min_size=2,
        max_size=5,
    ),
    decoupled=st.booleans(),
)
def test_flags_change_no_bit(width, steps, decoupled):
    def stepped(idle):
        weight, mean, square = torch.ones(50, width), torch.zeros(50, width), torch.zeros(50, width)
        optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)([weight], 0.1)
        optimizer.state[weight] = {"exp_avg": mean, "exp_avg_sq": square, "step": torch.zeros(())}
        for rows, decay in steps:
            rows = torch.tensor(rows, dtype=torch.long)
            weight.grad = torch.zeros_like(weight).index_fill_(0, rows, 1)
            group = optimizer.param_groups[0] | {"weight_decay": decay}
            with idle.declared(weight.grad, [rows]) if idle else contextlib.nullcontext():
                assert adam.step_group(optimizer, group, None)
        return torch.stack([weight, mean, square])

    assert torch.equal(stepped(IdleRows(50, width)), stepped(None))


def nothing(weight, optimizer):
    return None


def write_to_the_gradient(weight, optimizer):
    weight.grad.data[5] = 1


def replace_the_gradient(weight, optimizer):
    weight.grad = torch.ones(ROWS, WIDTH)


def write_to_the_state(weight, optimizer):
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[weight][name].data.add_(0.5)


def load_a_state(weight, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        saved["state"][0][name][5] = 1
    optimizer.load_state_dict(saved)


def decay_in_another_kernel(weight, optimizer):
    group = optimizer.param_groups[0]
    group.update(weight_decay=0.1, fused=True)
    optimizer.step()
    group.update(weight_decay=0, fused=None)


def fit(model, optimizer, batches, change=nothing):
    for number, ids in enumerate(batches):
        optimizer.zero_grad()
        model(own(ids)).square().mean().backward()
        if number == 3:
            change(model.weight, optimizer)
        optimizer.step()


def case(change):
    model = nn.Embedding(ROWS, WIDTH)
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    return functools.partial(fit, change=change), model, optimizer, torch.randint(ROWS, (6, 8))


@pytest.mark.parametrize(
    "change",
    [
        *(nothing, write_to_the_gradient, replace_the_gradient),
        *(write_to_the_state, load_a_state, decay_in_another_kernel),
    ],
)
def test_rows_that_the_loop_wakes_are_stepped(change):
    make = functools.partial(case, change)
    report = check(make, dtype=torch.float32, tolerance=1e-5, shard_embeddings=True)
    assert "is split" in report.applied["shard_embeddings"]


class AddsToTheFourthGradient(Pass):
    name = "adds"

    @contextlib.contextmanager
    def apply(self, job):
        steps = []

        def step(optimizer, has_closure):
            steps.append(optimizer)
            if len(steps) == 4:
                optimizer.param_groups[0]["params"][0].grad.add_(1)
            return contextlib.nullcontext()

        job.hooks.steps.add(Order.BATCHED_LOADER, step)  # innermost
        yield "adds 1"


def test_rows_that_a_pass_wakes_are_stepped_and_their_gradient_is_cleared():
    def outcome(**flags):
        wrap = in_workers(passes=AddsToTheFourthGradient(), **flags)
        return oracle.outcome(functools.partial(case, nothing), wrap, torch.float32)[0]

    oracle.assert_same(outcome(shard_embeddings=True), outcome(num_processes=1), 1e-5)
