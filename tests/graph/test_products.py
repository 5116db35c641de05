"""Few rows, epilogues and low-rank terms."""

import pytest
import torch
import torch.nn.functional as F
from models import Language, gradients, learn, padded
from torch import nn

from nano_accel.graph import engine
from nano_accel.ops import linear
from nano_accel.system import native_library


@pytest.fixture
def calls(monkeypatch):
    """The name and the arguments of each native call."""
    seen, call = [], native_library.call
    monkeypatch.setattr(native_library, "call", lambda *words: seen.append(words) or call(*words))
    return seen


def count(calls, name):
    return sum(words[0] == name for words in calls)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_few_rows_are_ours_where_nothing_learns(as_plain, calls, monkeypatch, transposed):
    def function(model, x):
        with torch.inference_mode():
            outputs = [model(x) for _ in range(3)]
        return outputs, learn(model, x)

    monkeypatch.setattr(linear, "_NARROWEST", 32)
    model = nn.Linear(40, 50)
    if transposed:
        model.weight.data = model.weight.data.t().contiguous().t()
    as_plain(function, model, torch.randn(5, 1, 40))
    assert count(calls, "few_rows_gemm") == (0 if transposed else 3)


def test_inference_that_gains_only_one_product_is_not_recorded_again(as_plain, monkeypatch):
    @torch.no_grad()
    def function(*models):
        return [model(torch.ones(rows, 8)) for model in models for rows in range(9, 17)]

    started, start = [], engine.Model.start
    monkeypatch.setattr(engine.Model, "start", lambda *given: started.append(1) or start(*given))
    as_plain(function, nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    assert len(started) == 1 + 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 20), nn.Linear(8, 20), nn.Linear(20, 8)

    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x.flatten(0, 1)).view(*x.shape[:2], -1)
        return x + self.down(F.dropout(hidden, 0.2))


def test_an_activation_and_a_residual_run_inside_their_products(as_plain, calls):
    def function(model, x):
        loss = model(x).square().sum()
        forward[:] = calls
        loss.backward()
        return loss, x.grad, gradients(model)

    forward = []
    as_plain(function, Block(), torch.randn(3, 7, 8, requires_grad=True))
    assert (count(forward, "fused_gemm"), count(forward, "run_program")) == (2, 0)


class Adapted(nn.Module):
    def __init__(self, base, form):
        super().__init__()
        self.base, self.form = base.requires_grad_(False), form
        self.down = nn.Parameter(torch.randn(3, base.in_features) / 4)
        self.up = nn.Parameter(torch.randn(base.out_features, 3) / 4)

    def forward(self, x):
        return self.form(self.base(x), x, self.down, self.up)


FORMS = {
    "peft": lambda y, x, a, b: y + F.linear(F.linear(F.dropout(x, 0.2), a), b) * 2,
    "matmul": lambda y, x, a, b: y.add_(x @ a.T @ b.T * 0.5),
    "computed weights": lambda y, x, a, b: x @ (a * 2).T.contiguous() @ b.tanh().T / 4 + y,
    "no sum": lambda y, x, a, b: y * F.linear(F.linear(x, a), b),
    "broadcast sum": lambda y, x, a, b: y[:1] + F.linear(F.linear(x, a.detach()), b),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_low_rank_term_is_one_kernel_with_skipped_rows_too(as_plain, calls, form):
    def function(model, tokens, labels):
        outputs = model(tokens, labels)
        outputs["loss"].backward(retain_graph=True)
        outputs["hidden"].square().mean().backward()  # which fills in the rows
        return outputs, gradients(model)

    model = Language()
    model.qkv, model.out = (Adapted(each, FORMS[form]) for each in (model.qkv, model.out))
    as_plain(function, model, *padded())
    indices = [words[1][6] for words in calls if words[0] == "low_rank_backward"]
    assert len(indices) == 4 and indices[0] is not None and indices[-1] is None


def test_a_low_rank_term_has_a_second_derivative(as_plain):
    def function(model, x):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        grad.square().mean().backward()
        return grad, gradients(model)

    x = torch.randn(5, 8, requires_grad=True)
    as_plain(function, Adapted(nn.Linear(8, 9), FORMS["peft"]), x)
