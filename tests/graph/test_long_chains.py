"""Planning a chain of operations takes work in proportion to its length, and no recursion."""

import sys

import pytest
import torch
import torch.nn.functional as F
from models import learn
from torch import nn

from nano_accel import accelerate


def repeated(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


def row_scalars(x, count):
    absorbed = x[..., :1].sigmoid() * 1e-3
    return x * repeated(lambda left: left - left * absorbed, 1 - absorbed, count)


def statistics(x, count):
    return x * repeated(lambda mean: mean + mean * -1e-3, x.mean(-1, keepdim=True), count)


def shared(x, count):
    scale = x.sigmoid()
    return repeated(lambda y: (y * scale).tanh(), x, count)


def many_terms(x, count):
    scores = repeated(lambda scores: scores + x[..., :1] * 1e-3, x @ x.mT, count)
    return scores.softmax(-1) @ x


def copied_bias(x, count):
    return F.scaled_dot_product_attention(x, x, x, repeated(torch.clone, x @ x.mT, count))


CHAINS = {
    "row scalars": row_scalars,
    "statistics": statistics,
    "a shared operand": shared,
    "views": lambda x, count: repeated(lambda y: y.flatten(2).view(x.shape).mT, x, count).tanh(),
    "terms of scores": many_terms,
    "copies of a bias": copied_bias,
    "parts": lambda x, count: torch.cat([x * 0.01 for _ in range(count)]),
}


class Chain(nn.Linear):
    def __init__(self, function, count):
        super().__init__(8, 8)
        self.function, self.count = function, count

    def forward(self, x):
        return self.function(super().forward(x), self.count)


@pytest.mark.parametrize("name", CHAINS)
def test_thousands_of_operations_give_plains_result(as_plain, name):
    torch.manual_seed(0)
    assert "graph" in as_plain(learn, Chain(CHAINS[name], 1200), torch.randn(1, 2, 8, 8) / 4).uses


def lines_run(model):
    count = 0

    def trace(frame, event, value):
        nonlocal count
        count += 1
        return trace

    fast, before = accelerate(lambda: model(torch.ones(1, 2, 8, 8)).sum()), sys.gettrace()
    sys.settrace(trace)
    try:
        fast()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("name", CHAINS)
def test_each_further_operation_costs_the_same(name):
    _, short, middle, long = (lines_run(Chain(CHAINS[name], n)) for n in (99, 100, 300, 500))
    assert long - middle < 1.2 * (middle - short)
