"""What one accelerated call works on."""

from __future__ import annotations

import dataclasses
import sys
import traceback
import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from nano_accel import report
from nano_accel.autotune import Tuner
from nano_accel.config.flags import Config
from nano_accel.distributed.comm.group import Group
from nano_accel.errors import NanoAccelWarning
from nano_accel.hooks import Hooks
from nano_accel.system import usercode


@dataclasses.dataclass
class Join:
    """The uneven end of a loader in whole-batch mode, as under DDP's `join`."""

    # How many of the last ranks have no batch in this iteration, and whether this is one of them.
    # Such a rank only takes part in the collectives, on a batch that must not count.
    joined: int = 0
    is_joined: bool = False

    def active(self, group: Group) -> int:
        return group.size - self.joined


@dataclasses.dataclass
class Job:
    """The modules, optimizers and loaders of a call, with its settings and its workers."""

    config: Config
    modules: list[nn.Module] = dataclasses.field(default_factory=list)
    optimizers: list[Optimizer] = dataclasses.field(default_factory=list)
    loaders: list[DataLoader[Any]] = dataclasses.field(default_factory=list)
    # For each module and optimizer, what passes keep from one call to the next.
    notes: dict[Any, dict[Any, Any]] = dataclasses.field(default_factory=dict)
    group: Group | None = None
    hooks: Hooks = dataclasses.field(default_factory=Hooks)
    report: report.Report = dataclasses.field(default_factory=report.Report)
    # The ids of the parameters of which each worker holds, and trains, only its own shard.
    sharded: set[int] = dataclasses.field(default_factory=set)
    # Set by a launcher that can collect a tensor from all the workers. Undoing a pass may then
    # leave a tensor in parts: its shards by rank, of which each worker has only its own.
    parts: dict[int, list[Tensor]] | None = None
    # The names of the passes under which no worker holds the objects whole. While there is one,
    # worker 0's objects are not written back.
    scattered: set[str] = dataclasses.field(default_factory=set)
    join: Join = dataclasses.field(default_factory=Join)
    # Whether the weights are copies in another dtype for the length of the call.
    recast: bool = False
    tuner: Tuner = dataclasses.field(default_factory=Tuner)
    _warned: set[str] = dataclasses.field(default_factory=set)

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def world_size(self) -> int:
        return self.group.size if self.group else 1

    @property
    def mode(self) -> str:
        if self.config.num_processes == 1:
            return report.SINGLE
        has_sampler = any(isinstance(loader.sampler, DistributedSampler) for loader in self.loaders)
        if self.config.whole_batches or (has_sampler and self.config.split_batches is None):
            return report.WHOLE_BATCHES
        return report.SPLIT

    def parameters(self) -> list[nn.Parameter]:
        """Every parameter of the modules and the optimizers, once."""
        found = [p for module in self.modules for p in module.parameters()]
        found += [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
        return list({id(parameter): parameter for parameter in found}.values())

    def notes_on(self, owner: nn.Module | Optimizer) -> dict[Any, Any]:
        return self.notes.setdefault(owner, {})

    def warn(self, message: str) -> None:
        """Warns once in a call, at the user's own line."""
        if message not in self._warned:
            self._warned.add(message)
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            level = next((n for n, file in enumerate(files, 1) if usercode.is_user_file(file)), 2)
            warnings.warn(message, NanoAccelWarning, stacklevel=level)


def record_failure(job: Job, operator: str, error: str) -> None:
    """One of our kernels has raised where PyTorch's did not."""
    job.report.failed.setdefault(operator, error)
    job.warn(
        f"A nano_accel kernel failed, so PyTorch's {operator} ran instead: {error}\n"
        "The result is right, but slower. Please report this bug."
    )
