"""A worker's loop in split mode: it computes its rows of each stage that the caller sends."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import mmap
import os
import pickle
import socket
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.config.flags import Config
from nano_accel.distributed.comm import heap
from nano_accel.distributed.comm.heap import Block
from nano_accel.distributed.comm.ordered_sum import OrderedSum
from nano_accel.distributed.ddp.transfer import channel
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch.split import messages
from nano_accel.distributed.launch.split.messages import Done, Failed, Gather, Parcel
from nano_accel.distributed.split.rows import Layout, Rows
from nano_accel.distributed.split.share import Kept, Share
from nano_accel.distributed.split.stage import Stage
from nano_accel.engine import execute
from nano_accel.system import cpus, torch_private


class News(NamedTuple):
    """What has changed since the last stage."""

    # The forward passes that will get no backward.
    dropped: list[int]
    # How much of each of the heap's segments is in use, and those whose descriptors follow.
    segments: dict[int, int]
    new_segments: list[int]
    forgets_stages: bool


def main(lifeline: socket.socket, calls: socket.socket, control: socket.socket) -> None:
    channel.own(lifeline)
    own = Channel(calls)
    with contextlib.suppress(EOFError, ConnectionError):
        rows, cores, spins = own.receive()
        log, inbox, *outbox = own.receive_descriptors()
        os.dup2(log, 2)
        faulthandler.enable(log, all_threads=False)
        cpus.pin(cores)
        Worker(own, rows, spins, inbox, *outbox).serve()
    os._exit(0)  # taking torch apart would keep the caller waiting


class Worker:
    """Without an `inbox` it shares no memory with the caller."""

    def __init__(
        self,
        calls: Channel,
        rows: Rows,
        spins: bool = False,
        inbox: int | None = None,
        outbox: int | None = None,
    ) -> None:
        self.rank, self.size = rows
        self._calls, self._rows, self._spins = calls, rows, spins
        self._inbox, self._outbox = inbox, outbox
        self._stages: dict[int, Stage] = {}
        self._segments: dict[int, mmap.mmap] = {}
        self._used: dict[int, int] = {}
        self._kept: dict[int, Kept] = {}
        self._call, self._failed = contextlib.ExitStack(), dict[str, str]()

    def serve(self) -> None:
        warnings.simplefilter("ignore")
        gc.collect()
        gc.freeze()
        while True:
            # Asleep, since the caller may use this core meanwhile.
            function, args = messages.receive(self._calls, False)
            try:
                reply: Done | Failed = Done(function(self, *args), self._failed)
            except (EOFError, ConnectionError):
                raise
            except Exception as error:
                reply = Failed(f"{type(error).__name__}: {error!s:.300}")
            self._calls.send(reply)
            del args, reply

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]:
        self._calls.send(Gather(purpose, value))
        return messages.receive(self._calls, self._spins)

    def begin(self, config: Config, threads: int, workers: list[int], uses_onednn: bool) -> None:
        """An accelerated call. `workers` are the ids of its processes on this host."""
        torch.set_num_threads(threads)
        torch.backends.mkldnn.set_flags(uses_onednn)
        job = self._call.enter_context(execute.share_job(config))
        job.tuner.workers, self._failed = workers, job.report.failed
        self._share = Share(job, self._rows, self)

    def end(self) -> None:
        self._kept, self._segments, self._failed = {}, {}, {}
        self._call.close()

    def forward(
        self,
        news: News,
        number: int,
        given: bytes | int,
        inputs: Sequence[Parcel],
        outputs: Sequence[Block] | None,
    ) -> list[Tensor] | None:
        """`given` is a new stage, or the key of an earlier one. Without `outputs` it gives them."""
        self._hear(news)
        stage = self._stages[given] if isinstance(given, int) else pickle.loads(given)
        self._stages[stage.key] = stage
        own = [self._own(x, port.layout) for x, port in zip(inputs, stage.inputs, strict=True)]
        found, kept = self._share.forward(stage, own)
        if kept.roots:
            self._kept[number] = kept
        if outputs is None:
            return [*map(messages.portable, found)]
        for block, port, rows in zip(outputs, stage.outputs, found, strict=True):
            self._rows.put(self._whole(block), port.layout, rows)
        return None

    def backward(
        self,
        news: News,
        number: int,
        grads: dict[int, Parcel],
        retains: bool,
        targets: dict[int, Block],
    ) -> dict[int, Any]:
        """Gives the inputs that have a gradient, with it if it has no target."""
        self._hear(news)
        kept = self._kept[number]
        stage, whole = kept.stage, {place: self._whole(each) for place, each in targets.items()}
        own = {place: self._own(x, stage.outputs[place].layout) for place, x in grads.items()}
        found = Gradients(stage, self._rows, whole, self._inbox, self._outbox)
        self._share.backward(kept, own, retains, found.give)
        return found.finish()

    def _hear(self, news: News) -> None:
        for number in news.dropped:
            self._kept.pop(number, None)
        descriptors = self._calls.receive_descriptors() if news.new_segments else []
        for number, descriptor in zip(news.new_segments, descriptors, strict=True):
            self._segments[number] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        self._segments = {number: self._segments[number] for number in news.segments}
        for number, used in news.segments.items():
            heap.populate(self._segments[number], self._used.get(number, 0), used)
        self._used = news.segments
        if news.forgets_stages:
            self._stages.clear()

    def _whole(self, block: Block) -> Tensor:
        return block.within(self._segments[block.segment])

    def _own(self, parcel: Parcel, layout: Layout | None) -> Tensor:
        is_whole = isinstance(parcel, Block)
        return self._rows.take(self._whole(parcel), layout) if is_whole else parcel  # type: ignore[arg-type, return-value]


class Gradients:
    """Takes one share's gradients of a stage's inputs to their whole `targets`."""

    def __init__(
        self,
        stage: Stage,
        rows: Rows,
        targets: dict[int, Tensor],
        inbox: int | None,
        outbox: int | None,
    ) -> None:
        self._stage, self._rows, self._targets = stage, rows, targets
        sums = {place: each for place, each in targets.items() if not stage.inputs[place].layout}
        # The worker before it may be in a BatchNorm, waiting for this one.
        self._sum = OrderedSum(sums, inbox, outbox, may_wait=not stage.has_norm)
        self._found: dict[int, Any] = {}

    def give(self, place: int, grad: Tensor | None) -> None:
        layout, target = self._stage.inputs[place].layout, self._targets.get(place)
        if target is not None and layout is None:
            self._sum.add(place, None if grad is None else grad.to_dense())
        elif target is not None and layout is not None:
            self._rows.put(target, layout, grad)
            self._found |= {} if grad is None else {place: None}
        elif grad is not None and place in self._stage.tables:
            self._found[place] = [*map(messages.portable, torch_private.sparse_parts(grad))]
        elif grad is not None:
            self._found[place] = messages.portable(grad.to_dense())

    def finish(self) -> dict[int, Any]:
        self._sum.finish()
        return self._found | dict.fromkeys(self._sum.filled)
