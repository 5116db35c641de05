"""Whatever a model does with its batch, the result is plain's, and its layers are shared."""

import random

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo.parts import batches, classify, descend, mlp, sgd

from nano_accel import accelerate


class Around(nn.Module):
    """`middle(self, hidden)` runs between two layers."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.calls, self.kept = middle, 0, []
        self.first, self.last = nn.Linear(6, 4), nn.Linear(4, 3)
        self.norm, self.gate = nn.BatchNorm1d(4), nn.Parameter(torch.zeros(()))
        self.places = nn.Parameter(torch.zeros(8, 4))
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        return self.last(self.middle(self, self.norm(self.first(x))))


class ClipNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def stores_an_attribute(self, h):
    self.aux = h.detach()
    return h


def counts_samples(self, h):
    self.kept.append(len(h))
    return h


def writes_a_buffer(self, h):
    self.centre.copy_(h[0].detach())
    return h


def hooks_a_tensor(self, h):
    h.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return h


MIXING = {
    "attention across samples": lambda self, h: (h @ h.T).softmax(1) @ h,
    "behind a zero gate": lambda self, h: h + self.gate * h.roll(1, 0),
    "among zeros": lambda self, h: h + (self.gate * h).cumsum(0),
    "softmax over the batch": lambda self, h: h.softmax(0),
    "the batch's deviation": lambda self, h: h / h.std(0),
    "the batch size as a number": lambda self, h: h / len(h),
    "the first sample": lambda self, h: h - h[0],
    "a shuffle": lambda self, h: h + h[torch.randperm(len(h))],
    "a branch on a value": lambda self, h: h if h[:, 0].tolist()[0] > 0 else -h,
    "a mask": lambda self, h: h + h[h[:, 0] > 0].sum(),
    "a loop over samples": lambda self, h: torch.stack([row.tanh() for row in h]),
    "weights for each place": lambda self, h: h + self.places[: len(h)],
    "from the sixth call on": lambda self, h: h.flip(0) if self.calls > 5 else h,
    "numpy noise": lambda self, h: h + torch.tensor(np.random.rand(len(h), 4)),
    "checkpointed dropout": lambda self, h: checkpoint(F.dropout, h, use_reentrant=False),
    "a custom backward": lambda self, h: ClipNorm.apply(h),
    "an attribute": stores_an_attribute,
    "a list": counts_samples,
    "a buffer": writes_a_buffer,
    "a tensor hook": hooks_a_tensor,
}

ROW_WISE = {
    "the batch's mean": lambda self, h: h - h.mean(0, keepdim=True).detach() + h.sum(0) / 9,
    "one entry of each row": lambda self, h: h * h[torch.arange(len(h)), h.argmax(1)][:, None],
    "two views in one tensor": lambda self, h: sum(F.dropout(torch.cat([h, -h])).split(len(h))),
    "RNG calls of many kinds": lambda self, h: (
        torch.normal(h.detach(), 0.1) * torch.bernoulli(h.detach().sigmoid())
        + h * torch.multinomial(h.softmax(1), 1) * torch.rand(len(h), 1) * torch.rand(4)
    ),
    "a layer that is skipped at random": lambda self, h: h.tanh() if random.random() < 0.5 else h,
    "dropout from the sixth call on": lambda self, h: F.dropout(h, 0.5 * (self.calls > 5)),
    "a zero gate": lambda self, h: h + self.gate * h.tanh(),
}


@pytest.mark.parametrize("name", MIXING | ROW_WISE)
def test_the_layers_around_any_code_are_shared(name, workers):
    report = oracle.check(lambda: classify(Around((MIXING | ROW_WISE)[name])), workers)
    assert report.models["Around"].shared == 8


def test_a_hook_on_an_inner_layer_sees_each_whole_batch_once(workers):
    def make():
        function, model, *rest = classify(mlp())
        seen = []
        model[0].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        return (lambda seen, *args: function(*args)), seen, model, *rest

    oracle.check(make, workers)


def test_an_input_changed_in_place_is_changed_whole(workers):
    def make():
        return classify(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)), list(batches()))

    oracle.check(make, workers)


class HandMadeMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 1)

    def forward(self, x, mask):
        return (self.out(x)[:, 0].square() * mask).sum() / mask.sum()


def test_equal_token_counts_in_the_first_batch_fool_nothing(workers):
    def train(model, optimizer, masks):
        return [descend(optimizer, model(torch.randn(6, 6), mask)) for mask in masks]

    def make():
        model = HandMadeMean()
        return train, model, sgd(model), [torch.ones(6)] * 2 + [torch.tensor([1.0] * 4 + [0, 0])]

    oracle.check(make, workers)


def test_an_error_in_one_workers_rows_is_the_plain_error(workers):
    def train(model, loader):
        outcomes = []
        for ids in loader:
            try:
                outcomes.append(model(ids).sum().item())
            except (IndexError, RuntimeError) as error:  # the second is from IPEX's kernel
                outcomes.append(repr(error))
        return outcomes

    def make():
        good, bad = torch.arange(6), torch.tensor([0, 1, 2, 3, 4, 99])
        return train, nn.Embedding(6, 2), [bad, good, good, good, good, bad, good]

    assert oracle.check(make, workers).models["Embedding"].shared == 5


class ResidualInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Conv1d(2, 4, 1), nn.Linear(4, 4)

    def forward(self, x):
        x = self.embed(x).transpose(1, 2)
        x += self.mix(x)
        return x


def test_a_shard_of_one_row_does_not_save_what_the_whole_batch_would_copy(workers):
    def make():
        x = torch.randn(workers + 1, 2, 3)
        return lambda model: model(x).sum().backward(), ResidualInPlace()

    oracle.check(make, workers)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(), mlp()

    def forward(self, x):
        hidden = self.actor[:2](x)
        return hidden, self.actor[2:](hidden).sigmoid(), self.critic(x)


def outputs_that_depend_on_each_other(model, x):
    hidden, action, _ = model(x)
    hidden.retain_grad()
    (slope,) = torch.autograd.grad(action.sum(), hidden, retain_graph=True)
    (action.sum() + hidden.sum()).backward()
    return slope, hidden.grad


def a_backward_for_each_tower(model, x):
    _, action, value = model(x)
    action.sum().backward()
    sgd(model.actor).step()
    value.sum().backward()


def hooks_on_a_tower_that_is_not_used(model, x):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    model(x)[1].sum().backward()


def a_partial_backward_and_then_the_rest(model, x):
    value = model(x)[2].sum()
    return torch.autograd.grad(value, model.critic[3].bias, retain_graph=True), value.backward()


def a_vectorised_jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model.eval()(x)[2], x, vectorize=True)


def mistakes(model, x):
    def twice(outputs):
        outputs[2].sum().backward()
        outputs[2].sum().backward()

    def changed_output(outputs):
        outputs[1].mul_(2).sum().backward()

    def stale_weights(outputs):
        with torch.no_grad():
            model.critic[3].weight.add_(1)
        outputs[2].sum().backward()

    errors = []
    for mistake in (twice, changed_output, stale_weights):
        with pytest.raises(RuntimeError) as caught:
            mistake(model(x))
        errors.append(str(caught.value)[:48])
        model.zero_grad()
    return errors


@pytest.mark.parametrize(
    "use",
    [
        outputs_that_depend_on_each_other,
        a_backward_for_each_tower,
        hooks_on_a_tower_that_is_not_used,
        a_partial_backward_and_then_the_rest,
        a_vectorised_jacobian,
        mistakes,
    ],
)
def test_autograd_sees_plains_graph(use):
    oracle.check(lambda: (use, Towers(), torch.randn(5, 6)), 2)


def test_backward_may_come_after_the_call():
    def make():
        return lambda model, x: model(x)[2].sum(), Towers(), torch.randn(5, 6)

    found = []
    for wrap in (lambda function: function), accelerate(num_processes=2, disable="tuning"):
        outcome, _ = oracle.outcome(make, wrap, torch.float64)
        outcome["returned"].backward()
        found.append(outcome)
    oracle.assert_same(*found)
