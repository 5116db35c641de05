import warnings

import pytest
import torch
from torch import nn

from nano_accel import accelerate
from nano_accel.optim import scaler

pytestmark = pytest.mark.usefixtures("every_pass_applies")
half = accelerate(precision=16)
X = torch.ones(1, 1)
# Its gradient overflows float16 at the first scale and at half of it, and then fits.
STEEP = 4.0


@pytest.fixture
def model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def test_a_gradient_too_small_for_float16_arrives_unscaled(model):
    @half
    def gradient():
        (model(X).sum() * 2.0**-30).backward()
        return model.weight.grad.item()

    assert gradient() == 2.0**-30


def test_gradients_accumulate_exactly(model):
    @half
    def accumulate():
        for factor in (0.5, 0.25, 0.125):
            (model(X).sum() * factor).backward()

    accumulate()
    assert model.weight.grad.item() == 0.875


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_that_share_memory_are_unscaled_once(model, sparse):
    a, b = (nn.Embedding(1, 1, sparse=sparse) for _ in range(2))

    @half
    def gradients(model, a, b):
        ids = torch.zeros(1, dtype=torch.long)
        x = a(ids) + b(ids) if sparse else a.weight.t() + b.weight.t()
        (model(x).sum() / 4).backward()
        return [each.weight.grad.to_dense().item() for each in (a, b)]

    assert gradients(model, a, b) == [0.25, 0.25]


def plain_step(model, optimizer, backward):
    backward()
    optimizer.step()


def clipped_step(model, optimizer, backward):
    backward()
    nn.utils.clip_grad_value_(model.parameters(), 100)
    optimizer.step()


def guarded_step(model, optimizer, backward):
    backward()
    if model.weight.grad.isfinite():
        optimizer.step()


def closure_step(model, optimizer, backward):
    optimizer.step(backward)


@pytest.mark.parametrize("step", [plain_step, clipped_step, guarded_step, closure_step])
def test_an_overflow_skips_the_step_and_halves_the_scale(model, step):
    @half
    def weights(optimizer):
        found = []
        for _ in range(4):
            optimizer.zero_grad()
            step(model, optimizer, lambda: (model(X).sum() * STEEP).backward())
            found.append(model.weight.item())
        return found

    assert weights(torch.optim.SGD(model.parameters(), lr=1 / 16)) == [1, 1, 0.75, 0.5]


def test_an_overflow_halves_the_scale_once_however_many_batches_accumulate(model):
    @half
    def step(optimizer):
        optimizer.zero_grad()
        for _ in range(4):
            (model(X).sum() * STEEP).backward()
        optimizer.step()
        return model.weight.item()

    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64)
    assert [step(optimizer) for _ in range(3)] == [1, 1, 0.75]


def test_the_scale_grows_after_enough_good_steps(model, monkeypatch):
    @half
    def finite(optimizer):
        optimizer.zero_grad()
        model(X).sum().backward()
        optimizer.step()
        return bool(model.weight.grad.isfinite())

    monkeypatch.setattr(scaler, "GROWTH_INTERVAL", 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    assert [finite(optimizer) for _ in range(4)] == [True, True, False, True]


def test_hooks_on_a_parameter_and_autograd_grad_see_true_gradients(model):
    seen = []

    @half
    def function():
        seen.extend(torch.autograd.grad(model(X).sum(), model.weight))
        model.weight.register_hook(lambda grad: seen.append(grad.clone()))
        model(X).sum().backward()

    function()
    assert [grad.item() for grad in seen] == [1, 1]


def test_workers_lower_the_scale_together_when_one_of_them_overflows(model):
    @accelerate(precision=16, num_processes=2)
    def weights(optimizer):
        found = []
        for _ in range(8):
            optimizer.zero_grad()
            loss = (model(X.repeat(2, 1)).flatten() * torch.tensor([STEEP, 0])).sum()
            guarded_step(model, optimizer, loss.backward)
            found.append(model.weight.item())
        return found

    with warnings.catch_warnings(action="ignore"):  # the workers see the real CPU
        found = weights(torch.optim.SGD(model.parameters(), lr=1 / 64))
    assert found[:2] == [1, 1]
    assert found[-2] - found[-1] == STEEP / 64
