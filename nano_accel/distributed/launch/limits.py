"""Refuses a number of workers that this machine can't start, before any of them has started."""

from __future__ import annotations

import resource

import psutil

from nano_accel.errors import ConfigError
from nano_accel.system import cpus

# The least that a process takes for itself by importing torch.
_WORKER_BYTES = 128 << 20
# Three channels, a log, and a pipe on each of two transports; and a few for the pool and the call.
_WORKER_DESCRIPTORS, _OTHER_DESCRIPTORS = 8, 16


def check(count: int) -> None:
    room = min(psutil.virtual_memory().available, cpus.memory_limit() or 1 << 62)
    if count * _WORKER_BYTES > room:
        raise ConfigError(
            f"num_processes is {count}, but each worker needs at least {_WORKER_BYTES >> 20} MB, "
            f"and {room >> 20} MB are free.\nUse fewer processes: more than one for each of the "
            f"{len(cpus.allowed())} cores gains nothing."
        )
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = psutil.Process().num_fds() + count * _WORKER_DESCRIPTORS + _OTHER_DESCRIPTORS
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise ConfigError(
            f"num_processes is {count}, which needs {needed} open files, and the limit is {limit}."
            "\nUse fewer processes, or raise the limit with `ulimit -n`."
        )
