"""Small training loops with their data in memory, where overhead is nearly all of a step.

A loop's `forward` is its code from the batch to the loss. `train` calls it as a method, so the loss
stays outside `Module.__call__`, as in users' loops, and a peer can still wrap all of it.
"""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal
from torch.optim import Optimizer

Batch = dict[str, Tensor]


class Loss(nn.Module):
    max_norm: float | None = None  # the gradients are clipped to it


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), activation())][:-1])


class Regression(Loss):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(8, 64, 64, 4)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.net(x), y)


def regression() -> tuple[Loss, Optimizer, Batch]:
    model, batch = Regression(), {"x": torch.randn(64, 8), "y": torch.randn(64, 4)}
    return model, torch.optim.Adam(model.parameters()), batch


class PPO(Loss):
    max_norm = 0.5

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(17, 64, 64, 6), mlp(17, 64, 64, 1)
        self.log_std = nn.Parameter(torch.zeros(6))

    def forward(
        self, x: Tensor, action: Tensor, before: Tensor, gain: Tensor, worth: Tensor
    ) -> Tensor:
        policy = Normal(self.actor(x), self.log_std.exp())
        ratio = (policy.log_prob(action).sum(1) - before).exp()
        loss = -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
        value_loss = F.mse_loss(self.critic(x).flatten(), worth)
        return loss + 0.5 * value_loss - 0.01 * policy.entropy().mean()


def ppo_update() -> tuple[Loss, Optimizer, Batch]:
    model, x, action = PPO(), torch.randn(64, 17), torch.randn(64, 6)
    before, (gain, worth) = Normal(0, 1).log_prob(action).sum(1), torch.randn(2, 64)
    batch = {"x": x, "action": action, "before": before, "gain": gain, "worth": worth}
    return model, torch.optim.Adam(model.parameters(), 3e-4, eps=1e-5), batch


class DQN(Loss):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(4, 120, 84, 2, activation=nn.ReLU)
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x: Tensor, after: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = reward + 0.99 * self.target(after).max(1).values
        return F.smooth_l1_loss(self.net(x).gather(1, action).squeeze(1), wanted)


def dqn() -> tuple[Loss, Optimizer, Batch]:
    model, (x, after) = DQN(), torch.randn(2, 128, 4)
    action, reward = torch.randint(2, (128, 1)), torch.rand(128)
    batch = {"x": x, "after": after, "action": action, "reward": reward}
    return model, torch.optim.RMSprop(model.net.parameters(), 2.5e-4), batch


class Cell(Loss):
    """An LSTM that is written out by hand."""

    def __init__(self) -> None:
        super().__init__()
        self.gates, self.head = nn.Linear(40, 128), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = c = torch.zeros(len(x), 32)
        for now in x.unbind(1):
            i, f, g, o = self.gates(torch.cat([now, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return (self.head(h) - x[:, 0, :1]).abs().mean()


def unrolled_cell() -> tuple[Loss, Optimizer, Batch]:
    """Time comes first in memory. The rows come first in the shape, for DDP to share them."""
    model, batch = Cell(), {"x": torch.randn(20, 32, 8).transpose(0, 1)}
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), batch


def build(name: str, steps: int) -> tuple[Loss, Optimizer, list[Batch]]:
    torch.manual_seed(0)
    model, optimizer, batch = globals()[name]()
    return model, optimizer, [batch] * steps


def train(
    model: nn.Module, optimizer: Optimizer, loader: list[Batch], max_norm: float | None
) -> dict[str, Any]:
    weights, losses = list(model.parameters()), []
    for batch in loader:
        loss = model.forward(**batch)
        optimizer.zero_grad()
        loss.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(weights, max_norm)
        optimizer.step()
        losses.append(loss.item())
    return {"losses": losses}
