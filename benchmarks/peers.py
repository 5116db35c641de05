"""The other tools. Each function sets one up, and gives back what trains an epoch with it.

`plain` is the workload as it was written. The rest get every setting that helps them: a tuned
allocator (from `team`), a fused optimizer, channels-last where it is faster, and a loader of only
their own rows.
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
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks import suite
from benchmarks.suite import Workload

Epoch = Callable[[], dict[str, Any]]

_LAYOUT_TRIALS = 3  # the first warms up


@dataclasses.dataclass(frozen=True)
class Place:
    """What one process of a contender is told."""

    bf16: bool
    processes: int
    rank: int
    folder: str  # private to the contender's processes


class Autocast(nn.Module):
    """`with torch.autocast(...)` around the model's call, as a user would add it to the loop."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            output = self.model(*args, **kwargs)
        return output.float() if isinstance(output, Tensor) else output


def plain(place: Place, workload: Workload) -> Epoch:
    model, optimizer, loader, train, _ = workload
    model = Autocast(model) if place.bf16 else model
    return lambda: train(model, optimizer, share_of(loader, place.rank, place.processes))


def tuned(place: Place, workload: Workload) -> Epoch:
    """Plain PyTorch, tuned by hand. With several processes it is DDP."""
    return plain(place, _replicated(place, _tuned(place, workload)))


def accelerate(place: Place, workload: Workload) -> Epoch:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    workload = _tuned(place, workload)
    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
    precision = "bf16" if place.bf16 else "no"
    tool = Accelerator(cpu=True, mixed_precision=precision, kwargs_handlers=[options])
    model, optimizer = tool.prepare(workload.model, workload.optimizer)
    return _own_backward(place, workload._replace(model=model, optimizer=optimizer), tool.backward)


def fabric(place: Place, workload: Workload) -> Epoch:
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    workload = _tuned(place, workload)
    tool = Fabric(
        accelerator="cpu",
        devices=place.processes,
        strategy=DDPStrategy(**_ddp_options()) if place.processes > 1 else "auto",
        precision="bf16-mixed" if place.bf16 else "32-true",
    )
    tool.launch()
    model, optimizer = tool.setup(workload.model, workload.optimizer)
    return _own_backward(place, workload._replace(model=model, optimizer=optimizer), tool.backward)


def compiled(place: Place, workload: Workload) -> Epoch:
    """Shapes are static until one changes, so padded text does not compile for each batch."""
    workload = _replicated(place, _tuned(place, workload))
    return plain(place, workload._replace(model=torch.compile(workload.model)))


def ipex(place: Place, workload: Workload) -> Epoch:
    """It fuses the optimizer itself."""
    import intel_extension_for_pytorch as extension

    if _gains_from_channels_last(place, workload):
        extension.enable_auto_channels_last()
    else:
        extension.disable_auto_channels_last()
    dtype = torch.bfloat16 if place.bf16 else torch.float32
    model, optimizer = extension.optimize(workload.model, dtype, workload.optimizer, inplace=True)
    return plain(place, _replicated(place, workload._replace(model=model, optimizer=optimizer)))


def share_of(loader: Any, rank: int, ranks: int) -> Any:
    """Loads only this rank's rows of each batch. The ranks have one seed, and so one order."""
    if ranks == 1:
        return loader
    if isinstance(loader, DataLoader):
        batches = [batch[rank::ranks] for batch in loader.batch_sampler or ()]
        if not all(batches):
            raise ValueError("a batch has fewer rows than there are processes")
        return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
    if len({len(values) for values in loader[0].values()}) > 1:
        raise ValueError("its batch is not made of rows that processes could share")
    return [{name: values[rank::ranks] for name, values in batch.items()} for batch in loader]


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


def _replicated(place: Place, workload: Workload) -> Workload:
    if place.processes == 1:
        return workload
    _join(place)
    return workload._replace(model=DistributedDataParallel(workload.model, **_ddp_options()))


def _gains_from_channels_last(place: Place, workload: Workload) -> bool:
    """By timing both layouts. Rank 0 decides, since DDP needs the same strides everywhere."""
    _join(place)
    if not any(isinstance(layer, nn.Conv2d) for layer in workload.model.modules()):
        return False
    layouts = torch.channels_last, torch.contiguous_format
    models = [copy.deepcopy(workload.model).train().to(memory_format=each) for each in layouts]

    def seconds(model: nn.Module) -> float:
        started = time.perf_counter()
        suite.loss_of(Autocast(model) if place.bf16 else model, batch).backward()
        return time.perf_counter() - started

    with torch.random.fork_rng():
        batch = next(iter(share_of(workload.loader, place.rank, place.processes)))
        try:
            trials = [[*map(seconds, models)] for _ in range(_LAYOUT_TRIALS)]
        except RuntimeError:  # from `view`
            return False
    channels_last, contiguous = map(min, zip(*trials, strict=True))
    gains = torch.tensor(channels_last < contiguous)
    if place.processes > 1:
        dist.broadcast(gains, 0)
    return bool(gains)


def _tuned(place: Place, workload: Workload) -> Workload:
    if _gains_from_channels_last(place, workload):
        workload.model.to(memory_format=torch.channels_last)
    old: Any = workload.optimizer
    accepted = inspect.signature(type(old)).parameters
    settings = {name: value for name, value in old.defaults.items() if name in accepted}
    (group,) = old.param_groups
    return workload._replace(optimizer=type(old)(group["params"], **settings | {"fused": True}))


def _own_backward(place: Place, workload: Workload, backward: Callable[[Tensor], None]) -> Epoch:
    """The workload's loop, with the one line that these tools have the user change."""
    model, optimizer, loader, _, clips = workload

    def epoch() -> dict[str, Any]:
        model.train()
        losses, clock = [], []
        for batch in share_of(loader, place.rank, place.processes):
            optimizer.zero_grad()
            loss = suite.loss_of(model, batch)
            backward(loss)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
            clock.append(time.perf_counter())
        return {"losses": losses, "clock": clock}

    return epoch
