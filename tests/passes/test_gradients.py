import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")
ODDITIES = {
    "none": lambda grads: grads,
    "zeros": lambda grads: [each * 0 for each in grads],
    "nan": lambda grads: [grads[0] * math.nan, *grads[1:]],
    "huge": lambda grads: [grads[0] * 1e30, *grads[1:]],
    "shared": lambda grads: [grads[0], grads[0], grads[2]],
    "strided": lambda grads: [grads[0].repeat_interleave(2)[::2], *grads[1:]],
    "missing": lambda grads: [None, *grads[1:]],
}


@settings(max_examples=60)
@given(
    size=st.sampled_from([1, 37, 70_001]),
    limit=st.sampled_from([0.0, 0.5, 1e6, math.inf]),
    kind=st.sampled_from([2, 2, 1, math.inf]),
    oddity=st.sampled_from([*ODDITIES]),
)
def test_clipping_gives_plains_norm_gradients_and_versions(both, size, limit, kind, oddity):
    def function():
        weights = [nn.Parameter(torch.zeros(n)) for n in (size, size, 600)]
        for weight, grad in zip(
            weights, ODDITIES[oddity]([*map(torch.randn_like, weights)]), strict=True
        ):
            weight.grad = grad
        norm = clip_grad_norm_(iter(weights), limit, kind)
        return norm, [
            (each.grad, each.grad._version > 0) for each in weights if each.grad is not None
        ]

    assert_close(*both(function), rtol=1e-4, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_is_reported_and_zeroing_is_plain(set_to_none):
    @accelerate
    def function(model):
        model(torch.ones(2)).sum().backward()
        clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters()).zero_grad(set_to_none)
        return model.bias.grad

    grad = function(nn.Linear(2, 2))
    assert (grad is None if set_to_none else not grad.any()) and function.report.uses["gradients"]
