"""Tells three spirals apart, in a run that a YAML file drives.

    python examples/runner.py [settings.yaml]

Stop it at any moment and start it again: it goes on where it was, and ends with the same weights.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import NanoAccelError, Runner


def spirals(count: int) -> TensorDataset:
    arms, radii = torch.arange(count) % 3, torch.rand(count) * 2 + 0.2
    angles = 2 * radii + arms * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    return TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], 1), arms)


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    points, arms = batch
    scores = model(points)
    right = scores.argmax(1) == arms
    return {"loss": F.cross_entropy(scores, arms), "accuracy": right.float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains with the settings in a file.")
    parser.add_argument("settings", nargs="?", default=Path(__file__).with_suffix(".yaml"))
    settings = parser.parse_args().settings

    torch.manual_seed(0)
    train_loader = DataLoader(spirals(4000), batch_size=64, shuffle=True)
    test_loader = DataLoader(spirals(1000), batch_size=256)
    hidden = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)]
    model = nn.Sequential(*hidden, nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)

    runner = Runner.from_config(settings, model, optimizer, step, scheduler)
    history = runner.train_and_eval(train_loader, test_loader)
    print(f"test accuracy {history.evaluations[runner.global_step]['accuracy']:.1%}")


if __name__ == "__main__":
    try:
        main()
    except NanoAccelError as error:
        sys.exit(str(error))
