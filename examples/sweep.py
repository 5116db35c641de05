"""A sweep of small models over all the cores, one trial on each.

    python examples/sweep.py

A small model can't keep several threads busy, so whole trials are the work to share. Optuna's
`n_jobs` works in the same way, but its threads wait for each other's Python.
"""

from __future__ import annotations

import argparse
import itertools
import time

import joblib
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate


def trial(width: int, rate: float, epochs: int) -> float:
    torch.manual_seed(0)
    points = torch.randn(5000, 16)
    labels = (points[:, :4].prod(1) > 0).long()
    loader = DataLoader(TensorDataset(points[:4000], labels[:4000]), 64, shuffle=True)
    hidden = nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(width, 2))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    with torch.no_grad():
        return model(points[4000:]).argmax(1).eq(labels[4000:]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs
    grid = [*itertools.product((32, 64, 128), (1e-3, 3e-3, 1e-2, 3e-2))]
    sweeps = {
        "plain, one after the other": (trial, 1),
        "plain, one on each core": (trial, -1),
        "accelerated, one on each core": (accelerate(trial), -1),
    }
    for name, (function, jobs) in sweeps.items():
        started = time.perf_counter()
        scores = joblib.Parallel(jobs)(joblib.delayed(function)(*each, epochs) for each in grid)
        best, (width, rate) = max(zip(scores, grid, strict=True))
        seconds = time.perf_counter() - started
        print(f"{name}: {seconds:.1f} s, test accuracy {best:.1%} at width {width}, rate {rate}")
        if jobs != 1:  # each sweep pays for starting its processes
            joblib.externals.loky.get_reusable_executor().shutdown()


if __name__ == "__main__":
    main()
