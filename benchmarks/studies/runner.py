"""What a step costs in the runner, under the decorator, and in Lightning's Trainer.

    python -m benchmarks.studies.runner [--workloads mlp cnn] [--processes 1]

Each keeps every step's loss. The runner and the Trainer also print their progress to a file and
write TensorBoard's event files. No checkpoint falls between the first timed step and the last.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.jobs import simple
from benchmarks.reports import markdown
from nano_accel import Runner, accelerate
from nano_accel.system import cpus

_STEPS = {"mlp": 100, "cnn": 40, "gpt": 10}
_WARM_UP_STEPS = 4

# contender(model, optimizer, loader, processes, folder) gives the clock at the end of each step.
Contender = Callable[[Any, Any, Any, int, str], list[float]]


def step(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs), targets.flatten())


class Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, run: Any) -> None:
        self.times.append(time.perf_counter())


def decorator(model: Any, optimizer: Any, loader: Any, processes: int, folder: str) -> list[float]:
    return accelerate(simple.train, num_processes=processes)(model, optimizer, loader)["clock"]


def runner(model: Any, optimizer: Any, loader: Any, processes: int, folder: str) -> list[float]:
    keys = {"num_epochs": 1, "num_processes": processes, "model_dir": folder}
    Runner(model, optimizer, step, hooks=(clock := Clock()), **keys).train(loader)
    return clock.times


def trainer(model: Any, optimizer: Any, loader: Any, processes: int, folder: str) -> list[float]:
    """One process on all the cores, which is the Trainer's default on a CPU."""
    import lightning

    times, losses = [], []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = step(self.model, batch)
            self.log("loss", loss)
            losses.append(loss.item())
            return loss

        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        def configure_optimizers(self) -> Any:
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        keys: Any = {"max_epochs": 1, "accelerator": "cpu", "default_root_dir": folder}
        lightning.Trainer(**keys).fit(Module(), loader)
    return times


def _ms_a_step(contender: Contender, workload: str, steps: int, processes: int) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w") as output,
        contextlib.redirect_stdout(output),
    ):
        times = contender(*simple.build(workload, steps + _WARM_UP_STEPS), processes, folder)
    return (times[-1] - times[_WARM_UP_STEPS - 1]) / steps * 1e3


def measure(workload: str, steps: int, rounds: int, processes: int) -> list[str]:
    """A ratio is the median of the rounds' own ratios, which cancels a slow drift."""
    contenders: list[Contender] = [decorator, runner, trainer]
    costs: dict[Contender, list[float]] = {each: [] for each in contenders}
    for number in range(rounds):
        for each in contenders[number % 3 :] + contenders[: number % 3]:
            costs[each].append(_ms_a_step(each, workload, steps, processes))
    ratios = (
        statistics.median(a / b for a, b in zip(costs[runner], costs[other], strict=True))
        for other in (decorator, trainer)
    )
    medians = (f"{statistics.median(each):.2f}" for each in costs.values())
    return [workload, *medians, *(f"{ratio:.3f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the runner's step.")
    parser.add_argument("--workloads", nargs="+", choices=simple.NAMES, default=["mlp", "cnn"])
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, help="timed steps in a round")
    given = parser.parse_args()
    rows = [
        measure(name, given.steps or _STEPS[name], given.rounds, given.processes)
        for name in given.workloads
    ]
    print(f"{cpus.name()}, {len(cpus.allowed())} cores, num_processes={given.processes}\n")
    head = ["ms a step", "decorator", "runner", "Trainer", "runner / decorator", "runner / Trainer"]
    print(markdown.table(head, rows))


if __name__ == "__main__":
    main()
