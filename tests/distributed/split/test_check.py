"""Models that can't be split exactly still give plain's result, with one warning."""

import random
import warnings

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo.parts import batches, classify, descend, mlp, sgd

from nano_accel import NanoAccelWarning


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


def refusals(make, workers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = oracle.check(make, workers, shared=False)
    return [str(w.message) for w in caught if w.category is NanoAccelWarning], report


@pytest.mark.parametrize("name", MIXING)
def test_a_call_that_needs_the_whole_batch_runs_whole(name, workers):
    (message,), report = refusals(lambda: classify(Around(MIXING[name])), workers)
    assert message.startswith("Around runs whole on every worker, because")
    assert report.models["Around"].reason in message
    assert report.models["Around.first"].shared


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_call_that_only_looks_like_it_is_split(name, workers):
    report = oracle.check(lambda: classify(Around(ROW_WISE[name])), workers)
    assert report.models["Around"].shared == 8


def test_the_warning_gives_the_operation_its_line_and_a_fix(workers):
    (message,), _ = refusals(lambda: classify(Around(MIXING["softmax over the batch"])), workers)
    assert "`softmax` mixes the samples" in message
    assert "test_check.py:" in message
    assert "outside the model's call" in message


def test_a_hook_on_an_inner_layer_sees_each_whole_batch_once(workers):
    def make():
        function, model, *rest = classify(mlp())
        seen = []
        model[0].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        return (lambda seen, *args: function(*args)), seen, model, *rest

    (message,), _ = refusals(make, workers)
    assert "a hook on Sequential.0" in message


def test_an_input_changed_in_place_is_changed_whole(workers):
    def make():
        return classify(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)), list(batches()))

    (message,), _ = refusals(make, workers)
    assert "changes its arguments" in message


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
            except IndexError as error:
                outcomes.append(str(error))
        return outcomes

    def make():
        good, bad = torch.arange(6), torch.tensor([0, 1, 2, 3, 4, 99])
        return train, nn.Embedding(6, 2), [bad, good, good, good, good, bad, good]

    assert oracle.check(make, workers).models["Embedding"].shared == 5


def test_a_trial_prints_nothing(workers, capsys):
    def talk(self, h):
        print("in forward")
        return h

    oracle.check(lambda: classify(Around(talk)), workers)
    assert capsys.readouterr().out.count("in forward") == 8 + 8


def test_a_check_leaves_a_models_own_numpy_generator_as_it_was(workers):
    class Jittered(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
            self.generator = np.random.default_rng(0)

        def forward(self, x):
            return super().forward(x) * self.generator.random()

    oracle.check(
        lambda: (lambda model: [model(torch.ones(6, 3)) for _ in range(3)], Jittered()), workers
    )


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

    with pytest.warns(NanoAccelWarning, match="on one row, it changes a tensor in place"):
        oracle.check(make, workers, shared=False)
