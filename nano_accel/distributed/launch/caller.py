"""A whole-batch call, from the caller's side: send it, supervise it, and write its results back."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nano_accel.distributed.ddp.transfer import (
    context,
    files,
    periodic_writeback,
    relay,
    unsendable,
    writeback,
)
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.messages import Call, Work
from nano_accel.distributed.ddp.transfer.pickling import Pickler, Table
from nano_accel.distributed.ddp.transfer.spans import Outgoing, Span
from nano_accel.distributed.launch import pool, warm
from nano_accel.distributed.launch.outcome import Outcome
from nano_accel.distributed.launch.pool import Pool, PoolSpec
from nano_accel.distributed.launch.supervise import Supervisor
from nano_accel.engine import discover
from nano_accel.engine.job import Job
from nano_accel.errors import TransferError
from nano_accel.system import random_state, torch_private
from nano_accel.system.patching import collector_paused

# A larger return arena is emptied after the call. Below this, its pages are worth keeping.
_RETURN_BYTES_KEPT = 256 << 20


def run(
    job: Job,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    spec: PoolSpec | None = None,
) -> Any:
    """Calls `function` in every worker, and leaves the caller as worker 0 was left."""
    pool.check_allowed()
    spec, kept = spec or PoolSpec.of(job.config), warm.current
    if torch_private.has_global_module_hooks():
        job.warn("Hooks registered for all modules don't reach the workers. Add them in the call.")
    with kept.exclusive():
        outgoing = Outgoing()
        with collector_paused():
            pickled, table = _pickle(job, function, args, kwargs, outgoing)
            workers, arenas = kept.pool(spec), kept.arenas()
            spans = outgoing.pack(arenas[0])
        outcome = Outcome(table, len(workers.members))
        workers.timeout = job.config.timeout
        supervisor = Supervisor(workers, outcome)
        intact, value, results = False, None, None
        try:
            workers.wait_until_ready()
            with supervisor.interrupts_held():
                _send(workers, job, pickled, spans, arenas)
                supervisor.wait()
                intact = supervisor.intact
                if (best := outcome.best()) is not None and (results := best.results):
                    holding = {0: arenas[1], **best.arenas}
                    value = writeback.apply(results, job, table, outgoing, holding)
            error = outcome.error()
        finally:
            outcome.close()
            job.report.exchange, job.report.pinned = workers.group_name, workers.pinned
            job.report.cores = [list(cores) for cores in workers.cores]
            if not intact or any(reply.needs_restart for reply in outcome.replies.values()):
                kept.discard(workers, gently=False)
            if arenas[1].size > _RETURN_BYTES_KEPT:
                arenas[1].clear()
    if error is not None:
        raise error
    if isinstance(value, writeback.Unreturned):
        raise TransferError(value.why)
    for message in results.left_out if results else ():
        job.warn(message)
    if clash := files.clash([reply.files_written for reply in outcome.replies.values()]):
        job.warn(clash)
    return value


def _pickle(
    job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], outgoing: Outgoing
) -> tuple[bytes, Table]:
    ambient = context.settings(), random_state.get(), relay.Setup.here()
    pickler = Pickler(outgoing)
    try:
        pickler.dump(
            Work(function, args, kwargs, job.config, job.objects, dict(job.notes), *ambient)
        )
    except Exception as error:
        roots = discover.roots(function, args, kwargs)
        raise TransferError(unsendable.explain(error, pickler.latest, roots)) from None
    for optimizer in job.optimizers:
        for state in optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if type(value) is torch.Tensor and value.layout is torch.strided:
                    outgoing.will_be_written(value.data_ptr())
    for tensor in _table_tensors(job) if job.config.shard_embeddings else ():
        outgoing.will_be_sharded(tensor.data_ptr())
    table = pickler.table()
    pickler.dump(writeback.copied_attributes(pickler, table))
    return pickler.file.getvalue(), table


def _table_tensors(job: Job) -> Iterator[torch.Tensor]:
    for module in (inner for outer in job.modules for inner in outer.modules()):
        if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            states = (optimizer.state.get(module.weight, {}) for optimizer in job.optimizers)
            for value in (module.weight, *(value for state in states for value in state.values())):
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    yield value


def _send(workers: Pool, job: Job, pickled: bytes, spans: list[Span], arenas: list[Arena]) -> None:
    workers.begin_call()
    import_context = context.ImportContext.here()
    with _standard_streams() as streams:
        for member in workers.members:
            call = Call(
                workers.calls_made,
                import_context,
                len(workers.spec.cores[member.rank]),
                pickled,
                spans,
                periodic_writeback.SECONDS,
            )
            own = streams if member.rank == 0 else []
            member.send(call, [*(arena.descriptor for arena in arenas), *own])


@contextlib.contextmanager
def _standard_streams() -> Iterator[list[int]]:
    """Descriptors 1 and 2 as they are now, for native code and child processes in worker 0."""
    with open(os.devnull, "wb") as null:
        first = {1: sys.__stdout__, 2: sys.__stderr__}
        # If one was closed, its number may since have gone to some other file.
        yield [n if stream and not stream.closed else null.fileno() for n, stream in first.items()]
