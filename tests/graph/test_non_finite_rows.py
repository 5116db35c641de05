"""Skipping rows hides no NaN: a loop that checks its loss or its gradients sees plain's."""

import pytest
import torch
import torch.nn.functional as F
from models import gradients
from torch import nn

from nano_accel import accelerate


class Tagger(nn.Module):
    """Its padded rows are zeros when they reach `middle`."""

    def __init__(self, middle):
        super().__init__()
        self.table, self.middle = nn.Embedding(20, 16, padding_idx=0), middle
        self.mix, self.head = nn.Linear(16, 16, False), nn.Linear(16, 8)

    def forward(self, ids):
        logits = self.head(self.middle(self.mix(self.table(ids))))
        return F.cross_entropy(logits, (ids % 8).masked_fill(ids == 0, -100))


def ids_with(padding):
    return torch.randint(1, 20, (32,)) * (torch.arange(32) >= padding)


def steps(model, *paddings):
    found = []
    for padding in paddings:
        model.zero_grad()
        (loss := model(ids_with(padding))).backward()
        found += [loss, *gradients(model)]
    return found


def length(h):
    return h.square().sum(-1, keepdim=True).sqrt()


MIDDLES = {
    "0 / 0": lambda h: h / length(h),
    "only in backward": lambda h: h / (length(h) + 1e-3),
    "infinite": lambda h: h.abs().rsqrt(),
    "in an operator without a kernel": lambda h: h * h.abs().log(),
}


@pytest.mark.parametrize("flags", [{}, {"num_processes": 2, "disable": "tuning"}], ids=str)
@pytest.mark.parametrize("paddings", [(12, 12), (0, 12, 7)], ids=["at once", "later"])
@pytest.mark.parametrize("middle", MIDDLES)
def test_one_that_the_model_makes_in_its_padding_reaches_the_gradients(
    as_plain, middle, paddings, flags
):
    model = Tagger(MIDDLES[middle])
    assert steps(model, 12)[2].isnan().any()
    assert "skipped_rows" not in as_plain(steps, model, *paddings, **flags).uses


def test_one_in_a_computed_row_has_every_row_computed_until_it_is_gone():
    def function(model):
        return steps(model, 12)

    model, fast, skips = Tagger(torch.sigmoid), accelerate(function), []
    for value in (1.0, torch.inf, 1.0):
        model.mix.weight.data[0, 0] = value
        torch.manual_seed(0)
        expected = function(model)
        torch.manual_seed(0)
        torch.testing.assert_close(fast(model), expected, equal_nan=True)
        skips.append("skipped_rows" in fast.report.uses)
    assert skips == [True, False, True]


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("middle", [lambda h: h + h.tanh(), lambda h: (h * 2).relu()])
def test_so_has_one_that_only_a_later_value_shows(as_plain, middle, value):
    def function(model):
        steps(model, 12)
        model.mix.weight.data[0, 0] = value
        return steps(model, 12)

    assert as_plain(function, Tagger(middle)).uses["skipped_rows"] == 1


class Attending(nn.ModuleList):
    def forward(self, x, real, as_sum):
        seen = real[:, None] & torch.ones(12, 12).tril().bool()
        q, k, v = self[0](x).chunk(3, -1)
        scores, added = q @ k.mT, torch.where(seen, 0, -torch.inf)
        scores = scores + added if as_sum else scores.masked_fill(~seen, -torch.inf)
        logits = self[1](scores.softmax(-1) @ v).view(-1, 8)
        return F.cross_entropy(logits, torch.where(real, 1, -100).view(-1))


@pytest.mark.parametrize("as_sum", [False, True])
def test_a_query_without_a_key_gives_nan_also_after_batches_that_had_none(as_plain, as_sum):
    def function(model):
        found, real = [], torch.arange(12) < torch.tensor([[5], [8]])
        for each in (real, real.flip(1)):
            model.zero_grad()
            model(torch.randn(2, 12, 8), each, as_sum).backward()
            found += gradients(model)
        assert found[-2].isnan().any() and not found[0].isnan().any()
        return found

    model = Attending([nn.Linear(8, 24), nn.Linear(8, 8)])
    assert as_plain(function, model).uses["skipped_rows"] == 1


def test_a_models_first_call_has_the_bits_of_a_later_one():
    model, fast, found = Tagger(torch.tanh), accelerate(steps), []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(fast(model, 12))
        assert "skipped_rows" in fast.report.uses
    assert all(map(torch.equal, *found))
