"""Random chains of views and pointwise operators keep their gradients when they are fused."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.transforms import fusion

OPERATIONS = [
    lambda r, x, y: x * y,
    lambda r, x, y: x + y.t(),
    lambda r, x, y: x - y.sum(r.randrange(2), keepdim=True),
    lambda r, x, y: x * y[r.randrange(6)],
    lambda r, x, y: x @ y / 3 + x,
    lambda r, x, y: torch.cat([x[:2], y[2:]]).tanh(),
    lambda r, x, y: torch.stack(x.unbind(1)[::-1]) * 0.5,
    lambda r, x, y: x.reshape(4, 9).t().reshape(6, 6).sigmoid(),
    lambda r, x, y: torch.where(x > y, x, y.sin()),
    lambda r, x, y: x.softmax(r.randrange(2)) + y.mean(),
    lambda r, x, y: (x * 1).mul_(y).add_(x),
    lambda r, x, y: F.dropout(x, 0.5) + F.layer_norm(y, (6,)),
    lambda r, x, y: F.pad(x[1:, ::2], (1, 2, 0, 1)).clamp(-r.random(), 1),
]


class Chain(nn.Linear):
    def forward(self, seed):
        r, values = random.Random(seed), [self.weight, self.weight * self.bias]
        for _ in range(r.randint(2, 14)):
            values.append(r.choice(OPERATIONS)(r, r.choice(values[-3:]), r.choice(values)))
        return (values[-1] * torch.randn(6, 6)).sum() + self.bias.square().sum()


def gradients(seed):
    torch.manual_seed(seed)
    model = Chain(6, 6)
    for _ in range(2):
        model(seed).backward()
    return model.weight.grad, model.bias.grad


@pytest.mark.parametrize("part", range(2))
def test_fusing_changes_no_gradient_and_saves_nodes(part, monkeypatch):
    def counting(nodes, buffers):
        counts.append((len(nodes), len(own := fused(nodes, buffers))))
        return own

    counts, fused, seeds = [], fusion.fused, range(part, 300, 2)
    monkeypatch.setattr(fusion, "fused", counting)
    fast = accelerate(lambda: [*map(gradients, seeds)])
    assert_close(fast(), fast.__wrapped__(), atol=1e-4, rtol=1e-3)
    before, after = map(sum, zip(*counts, strict=True))
    assert fast.report.uses["plans"] > len(seeds) and after < 0.8 * before
