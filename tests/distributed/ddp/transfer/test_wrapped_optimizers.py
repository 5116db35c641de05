"""Optimizers that wrap another and skip `Optimizer.__init__`, as Opacus's and Accelerate's do."""

import oracle
import pytest
import torch
from every_worker import check, in_workers, own
from torch import nn
from zoo.parts import descend, sgd


class Bare(torch.optim.Optimizer):
    def __init__(self, inner):
        self.optimizers, self.steps = [inner], 0

    def zero_grad(self):
        self.optimizers[0].zero_grad()

    def step(self):
        self.steps += 1
        self.optimizers[0].step()

    def state_dict(self):
        return {"steps": self.steps, "names": sorted(vars(self)), **self.optimizers[0].state_dict()}


class Sharing(Bare):
    def __init__(self, inner):
        super().__init__(inner)
        self.param_groups, self.state = inner.param_groups, inner.state


class Forwarding(Bare):
    def __getattr__(self, name):
        return getattr(self.optimizers[0], name)


def local_kind():
    class Local(Sharing):
        def step(self):
            super().step()

    return Local


def train(model, optimizer):
    for _ in range(3):
        descend(optimizer, model(own(torch.randn(6, 4))).square().mean())
    return type(optimizer)(sgd(model))


@pytest.mark.parametrize("kind", [Bare, Sharing, Forwarding, local_kind()])
def test_it_trains_as_plain_and_its_class_is_left_alone(kind):
    def make():
        model = nn.Linear(4, 2)
        return train, model, kind(sgd(model))

    step = kind.step
    check(make)
    assert kind.step is step


def test_the_warm_up_of_the_inner_optimizer_counts_on_across_calls():
    @in_workers(auto_lr=True)
    def step(model, optimizer):
        descend(optimizer, model(torch.ones(1)).sum())

    with oracle.seeded():
        model = nn.Linear(1, 1, bias=False)
        start, optimizer = model.weight.item(), Sharing(torch.optim.SGD(model.parameters(), 1.0))
        for _ in range(3):
            step(model, optimizer)
    assert start - model.weight.item() == pytest.approx(1 + 1.001 + 1.002, abs=1e-9)


def test_a_pass_that_hooks_the_optimizer_takes_the_inner_one():
    model = nn.Sequential(nn.Linear(4, 50), nn.Linear(50, 50), nn.Linear(50, 2))
    in_workers(train, sparsity=0.5)(model, optimizer := Sharing(sgd(model)))
    assert optimizer.steps == 3 and model[1].weight.eq(0).float().mean() > 0.3
