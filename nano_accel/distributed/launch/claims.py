"""Lets one user's jobs on a machine see which cores each other's workers are pinned to.

A claim is an empty memory file whose name lists the cores. Only its owner can see it, through
/proc, and it is gone when its process is.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import secrets
import time
from collections.abc import Callable, Iterator

from nano_accel.distributed.comm import memfd

Cores = tuple[tuple[int, ...], ...]

_CLAIM, _CHOOSING = "nano_accel-cores", "nano_accel-choosing"
# A name has at most 249 bytes, so one claim is a bit mask of this many cores.
_CORES_EACH = 512
_PATIENCE_SECONDS = 3.0


@contextlib.contextmanager
def claimed(choose: Callable[[collections.Counter[int]], Cores]) -> Iterator[Cores]:
    """Holds the cores that `choose` picks, given how many other jobs hold each one."""
    with contextlib.ExitStack() as claims:
        with _choosing_lock():
            cores = choose(taken())
            masks: dict[int, int] = collections.defaultdict(int)
            for core in (core for own in cores for core in own):
                masks[core - core % _CORES_EACH] |= 1 << core % _CORES_EACH
            for first, mask in masks.items():
                claims.callback(os.close, memfd.create(f"{_CLAIM} {first:x} {mask:x}"))
        yield cores


def taken() -> collections.Counter[int]:
    """For each core, how many other processes hold it."""
    held = set()
    for pid, fields in _published(_CLAIM):
        with contextlib.suppress(ValueError):
            first, mask = (int(field, 16) for field in fields)
            held |= {(pid, first + bit) for bit in range(mask.bit_length()) if mask >> bit & 1}
    return collections.Counter(core for _, core in held)


@contextlib.contextmanager
def _choosing_lock() -> Iterator[None]:
    """Jobs that start together choose one after the other. A frozen one is not waited for."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        flag = memfd.create(_CHOOSING)
        try:
            if not any(_published(_CHOOSING)) or time.monotonic() > deadline:
                yield
                return
        finally:
            os.close(flag)
        time.sleep(secrets.randbelow(100) / 1000)  # not from the user's generator


def _published(name: str) -> Iterator[tuple[int, list[str]]]:
    """The memory files called `name` in this user's other processes, with the rest of the name."""
    for folder in glob.glob("/proc/[0-9]*/fd"):
        pid = int(folder.split("/")[2])
        try:
            ours = pid != os.getpid() and os.stat(folder).st_uid == os.getuid()
            descriptors = os.listdir(folder) if ours else []
        except OSError:
            continue
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                first, *rest = os.readlink(f"{folder}/{descriptor}").split(" ")
                if first == f"/memfd:{name}":
                    yield pid, rest[:-1]  # the last word is "(deleted)"
