"""Who is timed. To add a peer, write a function that trains one epoch and give it a row."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from benchmarks import workloads


@dataclasses.dataclass(frozen=True)
class Place:
    """What one process of a contender is told."""

    bf16: bool
    processes: int
    rank: int
    folder: str  # private to the contender's processes


Train = Callable[[Place, nn.Module, Optimizer, DataLoader[Any]], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Contender:
    train: Train
    bf16: bool = False
    several: bool = False  # it uses `--processes` processes
    launched: bool = False  # the benchmark starts each of them, as torchrun would
    against: tuple[str, ...] = ()


class Autocast(nn.Module):
    """`with torch.autocast(...)` around the model's call, as a user would add it to the loop."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return self.model(inputs).float()


def plain(place: Place, model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any]) -> Any:
    return workloads.train(Autocast(model) if place.bf16 else model, optimizer, loader)


def ddp(place: Place, model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any]) -> Any:
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(os.path.join(place.folder, "store"), place.processes)
        dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.processes)
    # Its quickest settings: gradients live in the buckets, and buffers are not sent at each step.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, **no_buffers)
    return plain(place, wrapped, optimizer, share_of(loader, place.rank, place.processes))


def share_of(loader: DataLoader[Any], rank: int, ranks: int) -> DataLoader[Any]:
    """Loads only this rank's rows of each batch. The ranks have one seed, and so one order."""
    batches = [batch[rank::ranks] for batch in loader.batch_sampler or ()]
    return DataLoader(loader.dataset, batch_sampler=batches)


def ours(place: Place, model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any]) -> Any:
    from nano_accel import accelerate  # here, so that no peer's start-up pays for it

    decorate = accelerate(num_processes=place.processes, precision="bf16" if place.bf16 else None)
    return decorate(workloads.train)(model, optimizer, loader)


CONTENDERS = {
    "plain": Contender(plain),
    "ddp": Contender(ddp, several=True, launched=True),
    "ours-1": Contender(ours, against=("plain",)),
    "ours-n": Contender(ours, several=True, against=("ddp", "plain")),
    "plain-bf16": Contender(plain, bf16=True),
    "ddp-bf16": Contender(ddp, bf16=True, several=True, launched=True),
    "ours-1-bf16": Contender(ours, bf16=True, against=("plain-bf16", "plain")),
    "ours-n-bf16": Contender(ours, bf16=True, several=True, against=("ddp-bf16", "plain")),
}
