"""The caller and its workers as a `Team`. On one machine, tensors pass through a shared heap."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.heap import Heap
from nano_accel.distributed.launch.split import messages
from nano_accel.distributed.launch.split.messages import Parcel
from nano_accel.distributed.launch.split.pool import SplitPool, SplitPoolSpec
from nano_accel.distributed.launch.split.worker import Gradients, News, Worker
from nano_accel.distributed.launch.split.workers import Workers
from nano_accel.distributed.split import team as teams
from nano_accel.distributed.split.rows import Rows
from nano_accel.distributed.split.share import Kept, Share
from nano_accel.distributed.split.stage import Port, Stage
from nano_accel.distributed.split.team import Abandoned
from nano_accel.engine import execute
from nano_accel.engine.job import Job
from nano_accel.ir.strides import dense_strides
from nano_accel.system import cpus

_MOST_STAGES = 256


@dataclasses.dataclass(eq=False)
class _Begun:
    kept: Kept | None
    number: int
    pool: SplitPool
    # With a heap, the workers' graphs read these.
    given: list[Tensor]


class CallerTeam:
    def __init__(self, job: Job, spec: Any) -> None:
        shares_memory, report = isinstance(spec, SplitPoolSpec), job.report
        report.exchange, report.threads = spec.exchange, len(spec.cores[0])
        report.cores, report.pinned = [[*own] for own in spec.cores], shares_memory and cpus.CAN_PIN
        self.size, self.shares_weights = len(spec.cores), shares_memory
        self.bytes_a_second = 5e9 if shares_memory else 2e8
        self._job, self._workers = job, Workers(job, spec)
        self._heap = Heap() if shares_memory else None
        self._share: Share | None = None
        self._undo, self._numbers = contextlib.ExitStack(), itertools.count()
        self._begun: weakref.WeakSet[_Begun] = weakref.WeakSet()
        self._dropped: collections.deque[int] = collections.deque()
        # The pool that was last told of the heap, and the segments that it has.
        self._told: tuple[SplitPool | None, list[int]] = None, []

    @property
    def share(self) -> Share:
        if self._share is None:
            job = execute.share_job(self._job.config.for_a_share(), self._job)
            self._share = Share(self._undo.enter_context(job), Rows(0, self.size), self._workers)
        return self._share

    def obstacle(self) -> str | None:
        return self._workers.obstacle

    def close(self) -> None:
        with self._undo:
            if self._heap is not None:
                self._undo.callback(self._heap.close)
            try:
                self._workers.close()
            finally:
                for begun in self._begun:
                    begun.kept, begun.given = None, []

    def forward(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[list[Tensor], _Begun]:
        share, heap = self.share, self._heap
        with self._round() as pool, torch.no_grad():
            share.job.tuner.workers = pool.pids
            shared = [heap.take_in(x) if heap else x for x in inputs]
            make = heap.empty if heap else teams.empty
            outputs = [make(*teams.layout_for(port.meta)) for port in stage.outputs]
            # Aliases keep the memory of a weight whose `.data` is replaced.
            as_sent = Tensor.clone if stage.reach and not heap else Tensor.detach
            begun = _Begun(None, next(self._numbers), pool, [*map(as_sent, shared)])
            news, files = self._news(pool)
            given = stage.key if stage.key in pool.stages else messages.pickled(stage)
            blocks = heap and [heap.find(each) for each in outputs]
            parcels = self._parcels(shared, stage.inputs)
            own = {id(each): (news, begun.number, given, each, blocks) for each in parcels}
            self._workers.send(Worker.forward, [own[id(each)] for each in parcels], files)
            pool.stages.add(stage.key)
            rows = [share.rows.take(x, p.layout) for x, p in zip(inputs, stage.inputs, strict=True)]
            found, begun.kept = share.forward(stage, rows)
            self._put(0, outputs, stage.outputs, found)
            del found
            for rank, result in enumerate(self._workers.results(), 1):
                self._put(rank, outputs, stage.outputs, result or ())
        self._begun.add(begun)
        weakref.finalize(begun, self._dropped.append, begun.number)
        for place in stage.held if heap else ():  # the user gets ordinary memory
            outputs[place] = teams.empty(*teams.layout_for(stage.outputs[place].meta)).copy_(
                outputs[place]
            )
        return outputs, begun

    def backward(self, begun: _Begun, grads: Mapping[int, Tensor], retains: bool) -> dict[int, Any]:
        kept, share, heap = begun.kept, self.share, self._heap
        if kept is None or begun.pool is not self._workers.pool:
            raise Abandoned
        stage, ports = kept.stage, [kept.stage.outputs[place] for place in grads]
        with self._round() as pool:
            dense = (place for place in stage.reached(grads) if place not in stage.tables)
            targets = {place: self._gradient_for(stage.inputs[place]) for place in dense}
            shared = [heap.take_in(grad) if heap else grad for grad in grads.values()]
            blocks = {place: heap.find(each) for place, each in targets.items()} if heap else {}
            news, files = self._news(pool)
            parcels = self._parcels(shared, ports)
            own = {
                id(each): (news, begun.number, dict(zip(grads, each, strict=True)), retains, blocks)
                for each in parcels
            }
            self._workers.send(Worker.backward, [own[id(each)] for each in parcels], files)
            found = Gradients(stage, share.rows, targets, None, pool.outbox)
            rows = {n: share.rows.take(grad, stage.outputs[n].layout) for n, grad in grads.items()}
            share.backward(kept, rows, retains, found.give)
            results = [found.finish(), *self._workers.results()]
        return {
            place: self._joined(stage, place, targets.get(place), results)
            for place in set().union(*results)
        }

    def _joined(self, stage: Stage, place: int, whole: Tensor | None, results: list[Any]) -> Tensor:
        if whole is None:
            return teams.table_gradient(stage, place, [r[place] for r in results if place in r])
        layout = stage.inputs[place].layout
        if self._heap is None and layout is None and place not in results[0]:
            whole.zero_()
        for rank, result in enumerate(results[1:] if self._heap is None else (), 1):
            if layout is not None:
                Rows(rank, self.size).put(whole, layout, result.get(place))
            elif place in result:
                whole += result[place]
        return whole

    @contextlib.contextmanager
    def _round(self) -> Iterator[SplitPool]:
        with self._workers.round() as pool:
            if self._heap:
                self._heap.drop_sealed()
            yield pool
        if self._heap and self._heap.was_sealed:
            raise Abandoned

    def _gradient_for(self, port: Port) -> Tensor:
        """A parameter's lies as the parameter does, so that autograd need not copy it."""
        like = torch.empty_strided(*teams.layout_for(port.meta)[:2], device="meta")
        shape, strides = port.meta.shape, torch.empty_like(like).stride()
        strides = dense_strides(shape, range(len(shape))) if port.layout else strides
        return (self._heap.empty if self._heap else teams.empty)(shape, strides, port.meta.dtype)

    def _parcels(self, tensors: Sequence[Tensor], ports: Sequence[Port]) -> list[list[Parcel]]:
        """For each of the other workers."""
        if self._heap is not None:
            return [[*map(self._heap.find, tensors)]] * (self.size - 1)  # type: ignore[list-item]
        pairs = [*zip(tensors, ports, strict=True)]
        others = (Rows(rank, self.size) for rank in range(1, self.size))
        return [[messages.portable(own.take(x, p.layout)) for x, p in pairs] for own in others]

    def _put(self, rank: int, outputs: list[Tensor], ports: list[Port], own: Any) -> None:
        for whole, port, rows in zip(outputs, ports, own, strict=False):
            Rows(rank, self.size).put(whole, port.layout, rows)

    def _news(self, pool: SplitPool) -> tuple[News, list[int]]:
        """With the descriptors of the new segments."""
        segments = self._heap.segments if self._heap else []
        new = [
            each
            for each in segments
            if self._told[0] is not pool or each.number not in self._told[1]
        ]
        self._told = pool, [each.number for each in segments]
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        if forgets := len(pool.stages) > _MOST_STAGES:
            pool.stages.clear()
        news = News(
            dropped,
            {each.number: each.reserved for each in segments},
            [each.number for each in new],
            forgets,
        )
        return news, [each.descriptor for each in new]
