"""Runs a call in this process, as one rank of a group that torchrun or Kubernetes has started."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import torch

from nano_accel import report
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.tcp_transport import TcpTransport
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.distributed.ddp.transfer import files
from nano_accel.distributed.launch.cluster import connect, same_start
from nano_accel.distributed.launch.cluster.connect import Connection
from nano_accel.distributed.launch.cluster.variables import RankInfo
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError, DivergenceError, NanoAccelError, WorkerError
from nano_accel.system import cpus
from nano_accel.system.patching import patched

# A rank's reason for leaving a call, unless it has an exception to report.
_RETURNED, _CANCELLED = "returned", "cancelled"
_LEAVE_SECONDS = 5.0

_joined: dict[RankInfo, tuple[int, Connection]] = {}
# Rank 0 may be serving the rendezvous, which must outlive a broken connection.
_stores: dict[RankInfo, Any] = {}


@contextlib.contextmanager
def as_rank(rank_info: RankInfo, job: Job) -> Iterator[None]:
    connection = _join(rank_info, job.config.timeout or connect.RENDEZVOUS_SECONDS)
    tcp, group = connection.tcp, connection.group(job.config.process_group_backend)
    group.reset()
    tcp.timeout, job.group, job.report.exchange = job.config.timeout, group, group.name
    reason = _RETURNED
    try:
        with _cores(connection, group, job), _quiet(group), _files(connection, group, job):
            same_start.adopt(job, group)
            yield
    except Cancelled as cancelled:
        reason = _CANCELLED
        tcp.leave(reason)
        raise _cause(tcp, rank_info, connection).with_traceback(cancelled.__traceback__) from None
    except BaseException as error:
        reason = "raised " + "".join(traceback.format_exception_only(error)).strip()[:2000]
        raise
    finally:
        tcp.leave(reason)
        if tcp.lost:
            _joined.pop(rank_info)[1].close()


def _join(rank_info: RankInfo, seconds: float) -> Connection:
    if rank_info not in _joined:
        if rank_info not in _stores:
            _stores[rank_info] = connect.store_at(rank_info, seconds)
        try:
            _joined[rank_info] = os.getpid(), Connection(rank_info, _stores[rank_info], seconds)
        except WorkerError:
            if rank_info.rank != 0:  # the store may have gone with rank 0, and come back with it
                del _stores[rank_info]
            raise
    owner, connection = _joined[rank_info]
    if owner != os.getpid():
        raise ConfigError(
            f"This process is a fork of rank {rank_info.rank}, so it can't join the group.\n"
            "Give num_processes=1 for a call that it makes alone."
        )
    return connection


def _cause(tcp: TcpTransport, rank_info: RankInfo, connection: Connection) -> NanoAccelError:
    """Why this rank was cancelled. The one to blame may still be undoing its passes."""
    deadline = time.monotonic() + _LEAVE_SECONDS
    others = set(range(rank_info.size)) - {rank_info.rank}
    while True:
        reasons = {rank: tcp.leave_reason(rank) for rank in sorted(others)}
        for rank, reason in reasons.items():
            if reason is None and rank in tcp.lost:
                return WorkerError(
                    f"Rank {rank}, on {connection.hosts[rank].split()[0]}, is lost: "
                    f"{tcp.lost[rank]}.\nSee its log, and start all the ranks again."
                )
        for rank, reason in reasons.items():
            if reason not in (None, _RETURNED, _CANCELLED):
                return WorkerError(f"Rank {rank} {reason}")
        if None not in reasons.values() or time.monotonic() > deadline:
            return DivergenceError(
                f"Another rank left the function while rank {rank_info.rank} was waiting for it.\n"
                "Every rank must make the same model calls and run the same collectives."
            )
        tcp.poll(0.1)


@contextlib.contextmanager
def _cores(connection: Connection, group: Group, job: Job) -> Iterator[None]:
    """Ranks of a host with the same affinity mask divide it, whatever OMP_NUM_THREADS says."""
    chosen, mask = job.config.cpu_for_each_process, connection.masks[group.rank]
    same_mask = [rank for rank in connection.host_ranks if connection.masks[rank] == mask]
    if chosen is None:
        own = cpus.assign(len(same_mask), None)[same_mask.index(group.rank)]
    else:
        own = cpus.assign(1, [chosen[group.rank]])[0]
    # A pod's quota does not say which cores are its own: all the node's pods would take the first.
    pins = cpus.CAN_PIN and (chosen is not None or len(same_mask) > 1)
    assigned = group.all_gather_object(own, "assigning the cores")
    job.report.cores, job.report.pinned = [list(cores) for cores in assigned], pins
    every = [core for cores in assigned for core in cores]
    one_host = len(connection.host_ranks) == group.size and not job.config.process_group_backend
    # Between hosts, spinning would take the core from gloo's threads.
    connection.tcp.spins = one_host and len(set(every)) == len(every) <= (
        cpus.quota() or len(every)
    )
    before = torch.get_num_threads()
    with cpus.pinned(own) if pins else contextlib.nullcontext():
        try:
            # Replicas must round alike, and the thread count changes the order of sums.
            torch.set_num_threads(min(map(len, assigned)) if job.mode == report.SPLIT else len(own))
            yield
        finally:
            torch.set_num_threads(before)


@functools.cache
def _devnull() -> TextIO:
    """Never closed: a log handler made in the call may keep it."""
    return os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="replace", closefd=False)


@contextlib.contextmanager
def _quiet(group: Group) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if group.rank != 0:
            stack.enter_context(contextlib.redirect_stdout(_devnull()))
            stack.enter_context(contextlib.redirect_stderr(_devnull()))
            stack.enter_context(patched(logging.Logger, "callHandlers", lambda *_: None))
            stack.enter_context(patched(warnings, "showwarning", lambda *_: None))
        yield


@contextlib.contextmanager
def _files(connection: Connection, group: Group, job: Job) -> Iterator[None]:
    """`torch.save` writes once on each host, since the hosts may share no disk."""
    os.ftruncate(connection.ledger, 0)  # a barrier comes before this, and another before any save
    written: set[str] = set()
    with contextlib.ExitStack() as stack:
        watcher = files.Files(group.transport, connection.ledger)
        stack.enter_context(watcher.installed())
        with watcher.watching(written, alike=job.mode == report.SPLIT):
            yield
    every = group.all_gather_object(written, "the end of the call")
    if clash := files.clash(every):
        job.warn(clash)
