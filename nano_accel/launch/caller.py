"""One call, from the caller's side: send it, follow it, and write its results back."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nano_accel import cpus, discover, generators, report, torch_private
from nano_accel.errors import TransferError
from nano_accel.job import Job
from nano_accel.launch import context, files, output, pool, unsendable, warm, writeback
from nano_accel.launch.arena import Arena
from nano_accel.launch.messages import Call, Work
from nano_accel.launch.pickling import Pickler, Table, collector_paused
from nano_accel.launch.pool import Kind, Pool
from nano_accel.launch.spans import Outgoing, Span
from nano_accel.launch.supervise import Supervisor, interrupts_held

# A larger return arena is emptied after the call. Below this, its pages are worth keeping.
_RETURN_BYTES_KEPT = 256 << 20


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `function` in every worker, and leaves the caller as worker 0 was left."""
    pool.check_allowed()
    kind, kept = Kind.of(job.config), warm.current
    if torch_private.has_global_module_hooks():
        job.warn("Hooks registered for all modules don't reach the workers. Add them in the call.")
    with kept.turn():
        outgoing = Outgoing()
        with collector_paused():
            pickled, table = _pickle(job, function, args, kwargs, outgoing)
            workers, arenas = kept.pool(kind), kept.arenas()
            spans = outgoing.pack(arenas[0])
        intact = False
        try:
            workers.wait_until_ready()
            with interrupts_held() as interrupts:
                supervisor = Supervisor(workers, table, interrupts)
                _send(workers, job, pickled, spans, arenas)
                supervisor.wait()
                intact = supervisor.intact
                main = supervisor.answers.get(0)
                results = main and main.results
                value = results and writeback.apply(results, job, table, outgoing, arenas[1])
        finally:
            job.report.exchange, job.report.pinned = workers.exchange, cpus.CAN_PIN
            job.report.cores = [list(cores) for cores in kind.cores]
            if not intact:
                kept.discard(workers, gently=False)
            if arenas[1].size > _RETURN_BYTES_KEPT:
                arenas[1].clear()
    if (error := supervisor.error()) is not None:
        raise error
    if isinstance(value, writeback.Unreturned):
        raise TransferError(value.why)
    for message in results.left_out if results else ():
        job.warn(message)
    if clash := files.clash([answer.files_written for answer in supervisor.answers.values()]):
        job.warn(clash)
    return value


def shutdown() -> None:
    """Ends the warm workers and frees their memory. The next call starts new ones.

    >>> nano_accel.shutdown()
    """
    with warm.current.turn():
        warm.current.close()


def _pickle(
    job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], outgoing: Outgoing
) -> tuple[bytes, Table]:
    ambient = context.settings(), generators.get(), output.Setup.here()
    found = job.modules, job.optimizers, job.loaders, job.notes
    pickler = Pickler(outgoing)
    try:
        pickler.dump(Work(function, args, kwargs, job.config, *found, *ambient))
    except Exception as error:
        roots = discover.roots(function, args, kwargs)
        raise TransferError(unsendable.explain(error, pickler.latest, roots)) from None
    for optimizer in job.optimizers:
        for state in optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if type(value) is torch.Tensor and value.layout is torch.strided:
                    outgoing.will_be_written(value.data_ptr())
    table = pickler.table()
    pickler.dump(writeback.copied_attributes(pickler, table))
    return pickler.file.getvalue(), table


def _send(workers: Pool, job: Job, pickled: bytes, spans: list[Span], arenas: list[Arena]) -> None:
    workers.calls_made += 1
    workers.wiring.clear()
    os.ftruncate(workers.ledger, 0)
    place, shares = context.Place.here(), [len(cores) for cores in workers.kind.cores]
    with _standard_streams() as streams:
        for member in workers.members:
            # Replicas must round alike, and the thread count changes the order of sums.
            threads = min(shares) if job.mode == report.SPLIT else shares[member.rank]
            call = Call(workers.calls_made, place, threads, pickled, spans)
            own = streams if member.rank == 0 else []
            member.tell(call, [*(arena.descriptor for arena in arenas), *own])


@contextlib.contextmanager
def _standard_streams() -> Iterator[list[int]]:
    """Descriptors 1 and 2 as they are now, for native code and child processes in worker 0."""
    with open(os.devnull, "wb") as null:
        first = {1: sys.__stdout__, 2: sys.__stderr__}
        # If one was closed, its number may since have gone to some other file.
        yield [n if stream and not stream.closed else null.fileno() for n, stream in first.items()]
