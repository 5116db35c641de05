"""Split mode under a launcher: every rank runs the script, and computes its rows of each stage."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nano_accel import report
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint, replicas, same_batches
from nano_accel.distributed.split import team as teams
from nano_accel.distributed.split.data_parallel import DataParallel
from nano_accel.distributed.split.rows import Layout, Rows
from nano_accel.distributed.split.share import Kept, Share
from nano_accel.distributed.split.stage import Stage
from nano_accel.distributed.split.team import Abandoned
from nano_accel.engine.job import Job
from nano_accel.errors import DivergenceError
from nano_accel.hooks import loaders
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.system import torch_private

T = TypeVar("T")

_SAME_DATA = (
    "In the default mode every rank must hold the same batch. Seed the generator that makes "
    "it, or read it through a DataLoader; or use split_batches=False to give each its own."
)
# Between hosts, a stage's gradients are all-reduced in buckets of this size during its backward.
_BUCKET_BYTES = 1 << 20


class SameCalls(DataParallel):
    """Sees to it that the ranks make the same model calls on the same batches."""

    mode = report.SPLIT

    def start_epoch(self, proceed: loaders.Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
        calls = self.job.hooks.calls
        if self.group.alone or calls.inside or calls.is_in_backward:
            return proceed(loader)
        return same_batches.start_epoch(self.group, proceed, loader)

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self.group.alone or torch_private.has_other_modes():
            return proceed(module, args, kwargs)
        modules, name = torch_private.submodules(module), type(module).__name__
        parameters = self.replicated(p for m in modules for p in torch_private.own_parameters(m))
        summary = (
            fingerprint.of_tree((args, kwargs)),
            (zlib.crc32(bytes(each.training for each in modules)), torch.is_grad_enabled()),
            replicas.rng_checksum(),
            replicas.version_sum(parameters),
        )
        gathered = self.group.barrier(f"calling {name}", summary)
        inputs, modes, states, writes = zip(*gathered, strict=True)
        if len(set(inputs)) > 1:
            raise DivergenceError(f"The ranks gave {name} different inputs.\n{_SAME_DATA}")
        if len(set(modes)) > 1:
            raise DivergenceError(
                f"The ranks called {name} in different modes.\n"
                "Call `train()`, `eval()` and `no_grad()` on every rank alike."
            )
        replicas.align_generators(self.group, states)
        if len(set(writes)) > 1:
            replicas.compare(self.group, parameters)
        return proceed(module, args, kwargs)


@dataclasses.dataclass
class _Begun:
    kept: Kept | None
    number: int
    given: list[Tensor]


class Ranks:
    """As `Team`. `share_job` gives the job in which this rank computes its rows."""

    shares_weights = True

    def __init__(self, group: Group, share_job: Job) -> None:
        self.size, self._group, self._count = group.size, group, 0
        self.share, self.is_open = Share(share_job, Rows(group.rank, group.size), group), True
        self._start: Any = getattr(group, "overlaps", False) and group.start_all_reduce  # type: ignore[attr-defined]
        self.bytes_a_second = 1e9 if self._start else 3e9

    def obstacle(self) -> str | None:
        return None

    def close(self) -> None:
        self.is_open = False

    def forward(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[list[Tensor], _Begun]:
        self._count += 1
        ports = zip(inputs, stage.inputs, strict=True)
        given = [(x.detach(), port.layout) for x, port in ports]
        self._agree(stage, "inputs", [x for x, layout in given if layout], "a stage")
        own = [self.share.rows.take(*each) for each in given]
        parts, kept = self._on_all(lambda: self.share.forward(stage, own))
        if not stage.synchronises:
            self._group.broadcast([kept.leaves[n] for n in stage.written], "BatchNorm's statistics")
        outputs = [teams.empty(*teams.layout_for(port.meta)) for port in stage.outputs]
        for whole, port, part in zip(outputs, stage.outputs, parts, strict=True):
            self._gather(whole, port.layout, part)
        return outputs, _Begun(kept, self._count, [x for x, _ in given])

    def backward(self, begun: _Begun, grads: Mapping[int, Tensor], retains: bool) -> dict[int, Any]:
        kept, rows = begun.kept, self.share.rows
        if self._group.alone or not self.is_open or kept is None:
            raise Abandoned
        stage, found = kept.stage, {}
        self._agree(stage, "losses", [*grads.values()], f"backward of stage {begun.number}")
        own = {n: rows.take(grad, stage.outputs[n].layout) for n, grad in grads.items()}
        places = sorted(stage.reached(grads), reverse=True)
        summed = [n for n in places if not (stage.inputs[n].layout or n in stage.tables)]
        buckets = _Buckets(stage, summed, self._start)

        def give(place: int, grad: Tensor | None) -> None:
            found[place] = grad
            if place in buckets.waiting:
                buckets.add(place, grad)

        self._on_all(lambda: self.share.backward(kept, own, retains, give))
        flags = bytes(found[place] is not None for place in places)
        everyone = zip(places, *self._group.all_gather_object(flags, "gradients"), strict=True)
        reached = [place for place, *each in everyone if any(each)]
        sums = buckets.finish(self._group)
        return {n: sums[n] if n in sums else self._joined(stage, n, found[n]) for n in reached}

    def _joined(self, stage: Stage, place: int, own: Tensor | None) -> Tensor:
        meta, layout = stage.inputs[place][1:]
        if layout is not None:
            whole = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
            return self._gather(whole, layout, own)
        sent = None if own is None else [each.clone() for each in torch_private.sparse_parts(own)]
        parts = self._group.all_gather_object(sent, "a table's gradient")
        return teams.table_gradient(stage, place, [part for part in parts if part])

    def _gather(self, whole: Tensor, layout: Layout | None, own: Tensor | None) -> Tensor:
        assert layout is not None
        self.share.rows.put(whole, layout, own)
        places = [Rows(rank, self.size).place(whole, layout) for rank in range(self.size)]
        parts = [place.contiguous() for place in places]
        self._group.all_gather(parts, "gathering a model's rows")
        for place, part in zip(places, parts, strict=True):
            if part is not place:
                place.copy_(part)
        return whole

    def _agree(self, stage: Stage, what: str, tensors: list[Tensor], purpose: str) -> None:
        purpose = f"{purpose}, of {len(stage.steps)} operations"
        if len(set(self._group.barrier(purpose, fingerprint.of_tensors(tensors)))) > 1:
            raise DivergenceError(f"The ranks have computed different {what}.\n{_SAME_DATA}")

    def _on_all(self, action: Callable[[], T]) -> T:
        """A rank that fails goes straight to the closing barrier. Those that are still in another
        collective then see another purpose, raise `DivergenceError`, and go there too."""
        results, cause, purpose = [], None, "the end of a stage"
        try:
            results.append(action())
        except DivergenceError:
            cause = ""
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.300}"
        with contextlib.suppress(DivergenceError):
            if self._group.barrier(purpose, cause) == [None] * self.size:
                return results[0]
            raise Abandoned(cause or None)
        self._group.barrier(purpose, cause or "")
        raise Abandoned(cause or None)


class _Buckets:
    """Sums the gradients of replicated inputs, in one order on all the ranks."""

    def __init__(self, stage: Stage, places: list[int], start: Any) -> None:
        self.waiting, self._stage, self._start = {*places}, stage, start
        self._unsent, self._filling = collections.deque(places), list[Tensor]()
        self._grads: dict[int, Tensor] = {}
        self._waits: list[Callable[[], None]] = []

    def add(self, place: int, grad: Tensor | None) -> None:
        meta = self._stage.inputs[place].meta
        zeros = functools.partial(torch.zeros, meta.shape, dtype=meta.dtype, device="cpu")
        self._grads[place] = zeros() if grad is None else grad.to_dense()
        while self._unsent and self._unsent[0] in self._grads:
            self._filling.append(self._grads[self._unsent.popleft()])
            if self._start and sum(each.nbytes for each in self._filling) >= _BUCKET_BYTES:
                self._waits.append(self._start(self._filling, "summing a bucket of gradients"))
                self._filling = []

    def finish(self, group: Group) -> dict[int, Tensor]:
        for wait in self._waits:
            wait()
        group.all_reduce(self._filling, "summing gradients")
        return self._grads
