"""What a call of a small function costs over plain, once the first call has been made."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate

_CALLS = 12


def small(model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any]) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def _times(function: Callable[..., None]) -> list[float]:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(64, 16), torch.randn(64, 1)), batch_size=16)
    times = []
    for _ in range(_CALLS):
        started = time.perf_counter()
        function(model, optimizer, loader)
        times.append((time.perf_counter() - started) * 1e3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1)
    fast = accelerate(small, num_processes=parser.parse_args().processes)
    plain = statistics.median(_times(small)[1:])
    _, second, *later = _times(fast)
    print(f"The second call adds {second - plain:.1f} ms to plain's {plain:.1f} ms.")
    print(f"Each later one adds {statistics.median(later) - plain:.1f} ms.")


if __name__ == "__main__":
    main()
