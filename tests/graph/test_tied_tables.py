"""A tied table gets plain's gradient, dense, whichever of its uses the loss has."""

import copy

import forcing
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16, **options), nn.Linear(16, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        hidden = (self.table(tokens) * self.table(tokens.flip(1).int())).tanh()
        return hidden, self.head(hidden)


def both(model, outputs):
    (outputs[0].sum() + outputs[1].square().mean()).backward()


def without_the_head(model, outputs):
    outputs[0].sum().backward()


def one_after_the_other(model, outputs):
    outputs[1].square().mean().backward(retain_graph=True)
    outputs[0].sum().backward()


def with_a_hook(model, outputs):
    with model.table.weight.register_hook(lambda grad: grad.view(-1).clamp(-1, 1).view_as(grad)):
        both(model, outputs)


def to_the_second_order(model, outputs):
    (slope,) = torch.autograd.grad(outputs[1].square().mean(), model.head.weight, create_graph=True)
    slope.square().sum().backward()


def with_two_heads(model, outputs):
    other = model(torch.randint(50, (4, 30)))
    (outputs[1].square().mean() + other[1].sin().mean() + model.table.weight.sum()).backward()


def steps(model, backward):
    found = []
    for each in (both, backward, backward):
        model.zero_grad()
        each(model, model(torch.randint(50, (4, 30))))
        found.append(model.table.weight.grad)
    return found


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"padding_idx": -1}], ids=str)
@pytest.mark.parametrize(
    "backward",
    [both, without_the_head, one_after_the_other, with_a_hook, to_the_second_order, with_two_heads],
)
def test_its_gradient_is_plains(backward, options):
    model, fast, found = Tied(**options), accelerate(steps), []
    with forcing.forced("first"):
        for function in (steps, fast):
            torch.manual_seed(0)
            found.append(function(copy.deepcopy(model), backward))
    assert_close(*found, atol=1e-3, rtol=1e-4)
    # After a second derivative the graph stands aside.
    assert fast.report.operators["embedding"] >= 4 and not fast.report.failed


def test_no_table_of_zeros_is_made():
    def train(model):
        steps(model, both)
        outputs = model(torch.randint(50, (4, 30)))
        with torch.profiler.profile() as profile:
            both(model, outputs)
        return {each.name for each in profile.events()}

    with forcing.forced("first"):
        assert "aten::embedding_backward" not in accelerate(train)(Tied())


def test_an_index_out_of_range_raises_as_in_plain():
    def train(model):
        steps(model, both)
        model(torch.tensor([[50]]))

    with forcing.forced("first"), pytest.raises(IndexError, match="out of range"):
        accelerate(train)(Tied())
