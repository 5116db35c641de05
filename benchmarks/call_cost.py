"""What a call of a small function costs over plain, once the first call has been made."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.team import ROOT
from nano_accel import accelerate

_CALLS = 12


def measure(processes: int) -> dict[str, float]:
    """In ms, from a fresh process: the second call's cost, and the median of the calls after it."""
    command = [sys.executable, "-m", "benchmarks.call_cost", str(processes)]
    return json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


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


def main(processes: int) -> None:
    plain = statistics.median(_times(small)[1:])
    _, second, *later = _times(accelerate(small, num_processes=processes))
    costs = {"second_ms": second - plain, "later_ms": statistics.median(later) - plain}
    print(json.dumps({"plain_ms": plain, **costs}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
