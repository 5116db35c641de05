"""Runs a call in this process, as one rank of a group that torchrun or Kubernetes has started."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch

from nano_accel import report
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.tcp_transport import TcpTransport
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.distributed.ddp.transfer import files
from nano_accel.distributed.launch.cluster import connect, same_start
from nano_accel.distributed.launch.cluster.connect import Connection
from nano_accel.distributed.launch.cluster.variables import Seat
from nano_accel.engine import execute
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError, DivergenceError, NanoAccelError, WorkerError
from nano_accel.system import cpus
from nano_accel.system.patching import patched

# What a rank says when it leaves a call, unless it has an exception to report.
_RETURNED, _CANCELLED = "returned", "cancelled"
_FAREWELL_SECONDS = 5.0

_joined: dict[Seat, tuple[int, Connection]] = {}
# Rank 0 may be serving the rendezvous, which must outlive a broken connection.
_stores: dict[Seat, Any] = {}


def run(seat: Seat, job: Job, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    connection = _join(seat, job.config.timeout or connect.ARRIVAL_SECONDS)
    links, group = connection.links, connection.group(job.config.process_group_backend)
    group.reset()
    links.timeout, job.group, job.report.exchange = job.config.timeout, group, group.name
    farewell = _RETURNED
    try:
        with _cores(connection, group, job), _quiet(group), _files(connection, group, job):
            same_start.adopt(job, group)
            return execute.run(job, function, args, kwargs)
    except Cancelled as cancelled:
        farewell = _CANCELLED
        links.leave(farewell)
        raise _cause(links, seat, connection).with_traceback(cancelled.__traceback__) from None
    except BaseException as error:
        farewell = "raised " + "".join(traceback.format_exception_only(error)).strip()[:2000]
        raise
    finally:
        links.leave(farewell)
        if links.lost:
            _joined.pop(seat)[1].close()


def _join(seat: Seat, seconds: float) -> Connection:
    if seat not in _joined:
        if seat not in _stores:
            _stores[seat] = connect.store_at(seat, seconds)
        try:
            _joined[seat] = os.getpid(), Connection(seat, _stores[seat], seconds)
        except WorkerError:
            if seat.rank != 0:  # the store may have gone with rank 0, and come back with it
                del _stores[seat]
            raise
    owner, connection = _joined[seat]
    if owner != os.getpid():
        raise ConfigError(
            f"This process is a fork of rank {seat.rank}, so it can't join the group.\n"
            "Give num_processes=1 for a call that it makes alone."
        )
    return connection


def _cause(links: TcpTransport, seat: Seat, connection: Connection) -> NanoAccelError:
    """Why this rank was cancelled. The one to blame may still be undoing its passes."""
    deadline, others = time.monotonic() + _FAREWELL_SECONDS, set(range(seat.size)) - {seat.rank}
    while True:
        said = {rank: links.farewell_of(rank) for rank in sorted(others)}
        for rank, words in said.items():
            if words is None and rank in links.lost:
                return WorkerError(
                    f"Rank {rank}, on {connection.hosts[rank].split()[0]}, is lost: "
                    f"{links.lost[rank]}.\nSee its log, and start all the ranks again."
                )
        for rank, words in said.items():
            if words not in (None, _RETURNED, _CANCELLED):
                return WorkerError(f"Rank {rank} {words}")
        if None not in said.values() or time.monotonic() > deadline:
            return DivergenceError(
                f"Another rank left the function while rank {seat.rank} was waiting for it.\n"
                "Every rank must make the same model calls and the same exchanges."
            )
        links.listen(0.1)


@contextlib.contextmanager
def _cores(connection: Connection, group: Group, job: Job) -> Iterator[None]:
    """Ranks that may use the same cores of a host share them out, whatever OMP_NUM_THREADS says."""
    chosen, mask = job.config.cpu_for_each_process, connection.masks[group.rank]
    rivals = [rank for rank in connection.neighbours if connection.masks[rank] == mask]
    if chosen is None:
        own = cpus.assign(len(rivals), None)[rivals.index(group.rank)]
    else:
        own = cpus.assign(1, [chosen[group.rank]])[0]
    # A pod's quota does not say which cores are its own: all the node's pods would take the first.
    pins = cpus.CAN_PIN and (chosen is not None or len(rivals) > 1)
    shares = group.all_gather_object(own, "sharing out the cores")
    job.report.cores, job.report.pinned = [list(share) for share in shares], pins
    every = [core for share in shares for core in share]
    one_host = len(connection.neighbours) == group.size and not job.config.process_group_backend
    # Between hosts, spinning would take the core from gloo's threads.
    connection.links.spins = one_host and len(set(every)) == len(every) <= (
        cpus.quota() or len(every)
    )
    before = torch.get_num_threads()
    with cpus.pinned(own) if pins else contextlib.nullcontext():
        try:
            # Replicas must round alike, and the thread count changes the order of sums.
            torch.set_num_threads(min(map(len, shares)) if job.mode == report.SPLIT else len(own))
            yield
        finally:
            torch.set_num_threads(before)


@functools.cache
def _nowhere() -> TextIO:
    """Never closed: a log handler made in the call may keep it."""
    return os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="replace", closefd=False)


@contextlib.contextmanager
def _quiet(group: Group) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if group.rank != 0:
            stack.enter_context(contextlib.redirect_stdout(_nowhere()))
            stack.enter_context(contextlib.redirect_stderr(_nowhere()))
            stack.enter_context(patched(logging.Logger, "callHandlers", lambda *_: None))
            stack.enter_context(patched(warnings, "showwarning", lambda *_: None))
        yield


@contextlib.contextmanager
def _files(connection: Connection, group: Group, job: Job) -> Iterator[None]:
    """`torch.save` writes once on each host, since the hosts may share no disk."""
    os.ftruncate(connection.ledger, 0)  # there is a round before this, and another before any save
    written: set[str] = set()
    with contextlib.ExitStack() as stack:
        watcher = files.Files(group.transport, connection.ledger)
        stack.enter_context(watcher.installed())
        with watcher.watching(written, alike=job.mode == report.SPLIT):
            yield
    every = group.all_gather_object(written, "the end of the call")
    if clash := files.clash(every):
        job.warn(clash)
