"""The other tools. Each function sets one up, and gives back what trains an epoch with it.

`plain` and `ddp` are the workload as it was written. The rest get every setting that helps them:
channels-last where the model allows it, a fused optimizer, and a loader of only their own rows.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from benchmarks import workloads

Epoch = Callable[[], dict[str, Any]]
Loader = DataLoader[Any]


@dataclasses.dataclass(frozen=True)
class Place:
    """What one process of a contender is told."""

    bf16: bool
    processes: int
    rank: int
    folder: str  # private to the contender's processes


class Autocast(nn.Module):
    """`with torch.autocast(...)` around the model's call, as a user would add it to the loop."""

    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return self.model(inputs).float()


def plain(place: Place, model: Any, optimizer: Optimizer, loader: Loader) -> Epoch:
    model = Autocast(model) if place.bf16 else model
    return lambda: workloads.train(model, optimizer, share_of(loader, place.rank, place.processes))


def ddp(place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader) -> Epoch:
    return plain(place, _replicated(place, model), optimizer, loader)


def accelerate(place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader) -> Epoch:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    _join(place)
    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
    precision = "bf16" if place.bf16 else "no"
    tool = Accelerator(cpu=True, mixed_precision=precision, kwargs_handlers=[options])
    model, optimizer = tool.prepare(*_tuned(model, optimizer, loader))
    return _own_backward(place, model, optimizer, loader, tool.backward)


def fabric(place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader) -> Epoch:
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    _join(place)
    tool = Fabric(
        accelerator="cpu",
        devices=place.processes,
        strategy=DDPStrategy(**_ddp_options()) if place.processes > 1 else "auto",
        precision="bf16-mixed" if place.bf16 else "32-true",
    )
    tool.launch()
    model, optimizer = tool.setup(*_tuned(model, optimizer, loader))
    return _own_backward(place, model, optimizer, loader, tool.backward)


def compiled(place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader) -> Epoch:
    torch.compiler.reset()  # or a second workload counts as a change of shape
    model, optimizer = _tuned(model, optimizer, loader)
    return plain(place, torch.compile(_replicated(place, model), dynamic=False), optimizer, loader)


def ipex(place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader) -> Epoch:
    import intel_extension_for_pytorch as extension

    if _takes_channels_last(model, loader):
        extension.enable_auto_channels_last()
    else:
        extension.disable_auto_channels_last()
    dtype = torch.bfloat16 if place.bf16 else torch.float32
    model, optimizer = extension.optimize(model, dtype, optimizer, inplace=True)
    return plain(place, _replicated(place, model), optimizer, loader)


def share_of(loader: Loader, rank: int, ranks: int) -> Loader:
    """Loads only this rank's rows of each batch. The ranks have one seed, and so one order."""
    if ranks == 1:
        return loader
    batches = [batch[rank::ranks] for batch in loader.batch_sampler or ()]
    return DataLoader(loader.dataset, batch_sampler=batches)


def _join(place: Place) -> None:
    """Meets through a file, so that no tool opens a rendezvous port of its own."""
    if place.processes > 1 and not dist.is_initialized():
        store = dist.FileStore(os.path.join(place.folder, "store"), place.processes)
        dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.processes)


def _ddp_options() -> dict[str, Any]:
    """Its quickest: gradients live in the buckets, and buffers are not sent at each step."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers = "forward_sync_buffers" if renamed else "broadcast_buffers"
    return {"gradient_as_bucket_view": True, buffers: False}


def _replicated(place: Place, model: nn.Module) -> nn.Module:
    _join(place)
    return DistributedDataParallel(model, **_ddp_options()) if place.processes > 1 else model


def _takes_channels_last(model: nn.Module, loader: Loader) -> bool:
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return False
    trial: Any = copy.deepcopy(model)
    try:
        trial.to(memory_format=torch.channels_last).eval()(loader.dataset[:2][0])
    except RuntimeError:  # from `view`
        return False
    return True


def _tuned(model: Any, optimizer: Any, loader: Loader) -> tuple[nn.Module, Optimizer]:
    if _takes_channels_last(model, loader):
        model.to(memory_format=torch.channels_last)
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    return model, type(optimizer)(model.parameters(), **settings | {"fused": True})


def _own_backward(
    place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader, backward: Any
) -> Epoch:
    """`workloads.train`, with the one line that these tools have the user change."""

    def epoch() -> dict[str, Any]:
        model.train()
        losses, clock = [], []
        for inputs, targets in share_of(loader, place.rank, place.processes):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), targets.flatten())
            backward(loss)
            optimizer.step()
            losses.append(loss.item())
            clock.append(time.perf_counter())
        return {"losses": losses, "clock": clock}

    return epoch
