"""What one accelerated call works on."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from nano_accel import report
from nano_accel.autotune import Tuner
from nano_accel.config.flags import Config
from nano_accel.distributed.comm.group import Group
from nano_accel.errors import NanoAccelWarning
from nano_accel.hooks import Hooks
from nano_accel.optim.counting import Rounds
from nano_accel.system import usercode

# Python's, and that of PyTorch's allocator.
_OUT_OF_MEMORY = "MemoryError", "can't allocate memory", "not enough memory"


@dataclasses.dataclass
class Join:
    """The uneven end of a loader in whole-batch mode, as under DDP's `join`."""

    # How many of the last ranks have no batch in this iteration, and whether this is one of them.
    # Such a rank only takes part in the collectives, on a batch that must not count.
    joined: int = 0
    is_joined: bool = False

    def active(self, group: Group) -> int:
        return group.size - self.joined


# What passes keep about a module or an optimizer between calls, without touching the object.
earlier_notes: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Job:
    """The modules, optimizers and loaders of a call, with its settings and its workers.

    It keeps none of them alive, so a model that the function drops is freed.
    """

    def __init__(
        self,
        config: Config,
        objects: Iterable[Any] = (),
        notes: Mapping[Any, dict[Any, Any]] = {},
        group: Group | None = None,
    ) -> None:
        self.config, self.group = config, group
        self._objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # For each module and optimizer, what passes keep from one call to the next.
        self.notes = weakref.WeakKeyDictionary(notes)
        self.hooks, self.report, self.tuner = Hooks(), report.Report(), Tuner()
        # Each is told of a further model, and whether by `setup`, or else by its first call.
        self.on_model: list[Callable[[nn.Module, bool], None]] = []
        # Each is called in a further thread that goes on with this job.
        self.on_thread: list[Callable[[], None]] = []
        # The ids of the parameters of which each worker holds, and trains, only its own shard.
        self.sharded: set[int] = set()
        # Set by a launcher that can collect a tensor from all the workers. Undoing a pass may then
        # leave a tensor in parts: its shards by rank, of which each worker has only its own.
        self.parts: dict[int, list[Tensor]] | None = None
        # The names of the passes under which no worker holds the objects whole. While there is one,
        # worker 0's objects are not written back.
        self.scattered: set[str] = set()
        # Those of them under which this worker has come to hold everything after all.
        self.gathered: set[str] = set()
        self.join = Join()
        # For the report's steps. A loop without an optimizer has one for each backward pass.
        self._rounds, self.backward_passes = Rounds(), 0
        # What computes the shared calls, where the function runs only in the caller.
        self.team: Any = None
        # By the id of each table of which workers get only some rows: what is told how many.
        self.tables: dict[int, Callable[[int], None]] = {}
        # Whether it is one worker's, for its rows of the shared calls.
        self.is_a_share = False
        # Given a stage's key, what runs it and its inputs: the same compiled, or None.
        self.compiled: Callable[..., Any] = lambda *_: None
        # Whether the weights are copies in another dtype for the length of the call.
        self.recast = False
        # Of the first parameter of each model that has been called.
        self.dtypes: set[torch.dtype] = set()
        # How `num_processes="auto"` came out, for the report.
        self.counted: str | None = None
        self.warned: set[str] = set()
        for each in objects:
            self.add(each)

    def add(self, new: Any) -> bool:
        """Of modules it keeps the outermost that have parameters. False if nothing has changed."""
        if self.has(new):
            return False
        if isinstance(new, nn.Module):
            if next(new.parameters(), None) is None:
                return False
            for layer in new.modules():
                self._layers.add(layer)
                self._objects.pop(id(layer), None)
        self._objects[id(new)] = new
        return True

    def has(self, each: Any) -> bool:
        return id(each) in self._objects or (isinstance(each, nn.Module) and each in self._layers)

    @property
    def objects(self) -> list[Any]:
        return [*self.modules, *self.optimizers, *self.loaders]

    @property
    def modules(self) -> list[nn.Module]:
        return [each for each in self._objects.values() if isinstance(each, nn.Module)]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for each in self._objects.values() if isinstance(each, Optimizer)]

    @property
    def loaders(self) -> list[DataLoader[Any]]:
        return [each for each in self._objects.values() if isinstance(each, DataLoader)]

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
        if self.team is not None:
            return report.SPLIT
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
        """A layer that the loop calls by itself has notes too, which no call knows beforehand."""
        if (own := self.notes.get(owner)) is None:
            own = self.notes[owner] = earlier_notes.get(owner, {})
        return own

    @contextlib.contextmanager
    def reporting_use(self, name: str, reason: str | Callable[[], str]) -> Iterator[None]:
        """Around a pass that is ready for any model. If it did nothing, it counts as skipped."""
        try:
            yield
        finally:
            if name not in self.report.uses and name not in self.report.operators:
                self.report.applied.pop(name, None)
                self.report.skipped[name] = reason if isinstance(reason, str) else reason()

    def count_step(self, optimizer: Optimizer) -> None:
        self.report.steps += self._rounds.begins_with(optimizer, self.backward_passes)

    def why_no_kernels(self) -> str | None:
        """What has kept all the model calls from our kernels, whatever their size."""
        if not self.dtypes:
            return "no call of a torch.nn.Module that has parameters was seen on the CPU"
        if self.dtypes.isdisjoint((torch.float32, torch.bfloat16)):
            names = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in self.dtypes))
            return f"our kernels are for float32 and bf16, and the model is {names}"
        return None

    def warn(self, message: str) -> None:
        """Warns once in a call, at the user's own line."""
        if message not in self.warned:
            self.warned.add(message)
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            level = next((n for n, file in enumerate(files, 1) if usercode.is_user_file(file)), 2)
            warnings.warn(message, NanoAccelWarning, stacklevel=level)


def record_failure(job: Job, operator: str, error: str) -> None:
    """One of our kernels has raised where PyTorch's did not."""
    job.report.failed.setdefault(operator, error)
    if any(words in error for words in _OUT_OF_MEMORY):
        cause, advice = "Memory ran out in a nano_accel kernel", "A smaller batch needs less."
    else:
        cause, advice = "A nano_accel kernel failed", "Please report this bug."
    job.warn(
        f"{cause}, so PyTorch's {operator} ran instead: {error}\n"
        f"The result is right, but slower. {advice}"
    )
