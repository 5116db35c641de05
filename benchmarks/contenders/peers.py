"""The other tools. Each function sets one up, and gives back what trains an epoch with it.

`plain` is the loop as it was written. The rest get every setting that helps them: the allocator and
MKL (from `preloads`), a fused optimizer, channels-last where it is faster, distributions that check
no arguments, and a loader of only their own rows.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
import inspect
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks.jobs.loops import Epoch, Loop

_LAYOUT_TRIALS = 3  # the first warms up


@dataclasses.dataclass(frozen=True)
class Place:
    """What one process of a contender is told."""

    bf16: bool
    processes: int = 1
    rank: int = 0
    folder: str = ""  # private to the contender's processes


class Autocast(nn.Module):
    """`with torch.autocast(...)` around the model's call, as a user would add it to the loop."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            output = self.model(*args, **kwargs)
        return output.float() if isinstance(output, Tensor) else output


def plain(place: Place, loop: Loop) -> Epoch:
    model, optimizer, loader, train = loop
    model = Autocast(model) if place.bf16 else model
    if isinstance(loader, DataLoader):  # it draws new batches for each epoch
        return lambda: train(model, optimizer, share_of(loader, place.rank, place.processes))
    own = share_of(loader, place.rank, place.processes)
    return lambda: train(model, optimizer, own)


def tuned(place: Place, loop: Loop) -> Epoch:
    """Plain PyTorch, tuned by hand. With several processes it is DDP."""
    return plain(place, _replicated(place, _tuned(place, loop)))


def compiled(place: Place, loop: Loop, backend: str = "inductor") -> Epoch:
    """Shapes are static until one changes, so padded text does not compile for each batch."""
    loop = _tuned(place, loop)
    return plain(place, loop._replace(model=torch.compile(loop.model, backend=backend)))


def load_inductor() -> None:
    """Its imports, and its test of the compiler, would take seconds for each job."""
    importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()


def load_zentorch() -> None:
    # It is made for inference, and would keep multiplying by the first step's weights.
    os.environ["ZENDNNL_MATMUL_WEIGHT_CACHE"] = "0"
    importlib.import_module("zentorch")
    load_inductor()


def zentorch(place: Place, loop: Loop) -> Epoch:
    """AMD's backend for `torch.compile`, which its import registers."""
    load_zentorch()
    return compiled(place, loop, "zentorch")


def load_ipex() -> Any:
    return importlib.import_module("intel_extension_for_pytorch")


def ipex(place: Place, loop: Loop) -> Epoch:
    """It fuses the optimizer itself."""
    extension = load_ipex()
    Distribution.set_default_validate_args(False)
    if _gains_from_channels_last(place, loop):
        extension.enable_auto_channels_last()
    else:
        extension.disable_auto_channels_last()
    dtype = torch.bfloat16 if place.bf16 else torch.float32
    model, optimizer = extension.optimize(loop.model, dtype, loop.optimizer, inplace=True)
    return plain(place, loop._replace(model=model, optimizer=optimizer))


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
    return [{name: rows[rank::ranks].clone() for name, rows in batch.items()} for batch in loader]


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


def _replicated(place: Place, loop: Loop) -> Loop:
    if place.processes == 1:
        return loop
    _join(place)
    return loop._replace(model=DistributedDataParallel(loop.model, **_ddp_options()))


def _gains_from_channels_last(place: Place, loop: Loop) -> bool:
    """By timing both layouts. Rank 0 decides, since DDP needs the same strides everywhere."""
    _join(place)
    if not any(isinstance(layer, nn.Conv2d) for layer in loop.model.modules()):
        return False
    layouts = torch.channels_last, torch.contiguous_format
    models = [copy.deepcopy(loop.model).train().to(memory_format=each) for each in layouts]

    def seconds(model: nn.Module) -> float:
        started = time.perf_counter()
        (Autocast(model) if place.bf16 else model)(**batch)["loss"].backward()
        return time.perf_counter() - started

    with torch.random.fork_rng():
        batch = next(iter(share_of(loop.loader, place.rank, place.processes)))
        try:
            trials = [[*map(seconds, models)] for _ in range(_LAYOUT_TRIALS)]
        except RuntimeError:  # from `view`
            return False
    channels_last, contiguous = map(min, zip(*trials, strict=True))
    gains = torch.tensor(channels_last < contiguous)
    if place.processes > 1:
        dist.broadcast(gains, 0)
    return bool(gains)


def _tuned(place: Place, loop: Loop) -> Loop:
    Distribution.set_default_validate_args(False)
    if _gains_from_channels_last(place, loop):
        loop.model.to(memory_format=torch.channels_last)
    old: Any = loop.optimizer
    accepted = inspect.signature(type(old)).parameters
    settings = {name: value for name, value in old.defaults.items() if name in accepted}
    settings["fused" if "fused" in accepted else "foreach"] = True
    (group,) = old.param_groups
    return loop._replace(optimizer=type(old)(group["params"], **settings))
