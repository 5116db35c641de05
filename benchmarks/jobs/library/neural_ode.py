"""torchdiffeq: a small network learns a damped oscillator through the dopri5 solver."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn
from torchdiffeq import odeint

GRID = np.linspace(0, 25, 1000, dtype=np.float32)
SPIRAL = 2 * np.exp(-0.05 * GRID)[:, None] * np.stack([np.cos(2 * GRID), np.sin(2 * GRID)], 1)
TIMES, PATH = torch.from_numpy(GRID), torch.from_numpy(SPIRAL)


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, time: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return self.layers(state)


def train() -> list[float]:
    torch.manual_seed(0)
    field, losses = Field(), []
    optimizer = torch.optim.RMSprop(field.parameters(), 1e-3)
    for _ in range(300):
        target = PATH[torch.randint(990, (20,)) + torch.arange(10)[:, None]]
        optimizer.zero_grad()
        loss = (odeint(field, target[0], TIMES[:10]) - target).abs().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
