"""What the caller keeps between calls: a few pools, and the two arenas that they all use."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util  # noqa: F401 (its exit handler must run after ours)
import os
import threading
from collections.abc import Iterator

from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.launch.pool import Pool, PoolSpec
from nano_accel.errors import ConfigError

_MAX_POOLS = 3


class PoolCache:
    def __init__(self) -> None:
        self._pools: dict[PoolSpec, Pool] = {}
        self._arenas: list[Arena] = []
        self._lock = threading.RLock()
        self._busy = False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Calls from several threads go one after the other."""
        with self._lock:
            if self._busy:
                raise ConfigError(
                    "The workers are busy with the call that this code has interrupted.\n"
                    "Don't use nano_accel from a signal handler or a log handler."
                )
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    def arenas(self) -> list[Arena]:
        """One for what is sent, and one for what comes back."""
        self._arenas = self._arenas or [Arena(), Arena()]
        return self._arenas

    def pool(self, spec: PoolSpec) -> Pool:
        if spec in self._pools and not self._pools[spec].is_current():
            self.discard(self._pools[spec])
        if spec not in self._pools and len(self._pools) == _MAX_POOLS:
            self.discard(next(iter(self._pools.values())))
        # The most recently used pool goes last.
        self._pools[spec] = self._pools.pop(spec) if spec in self._pools else spec.start()
        return self._pools[spec]

    def borrow(self, spec: PoolSpec) -> Pool:
        """For a call that runs in the caller meanwhile. Another thread's call gets another pool."""
        with self.exclusive():
            self.pool(spec)
            return self._pools.pop(spec)

    def give_back(self, pool: Pool) -> None:
        with self.exclusive():
            if pool.spec in self._pools or len(self._pools) == _MAX_POOLS:
                self.discard(self._pools.get(pool.spec) or next(iter(self._pools.values())))
            self._pools[pool.spec] = pool

    def holds(self, pool: Pool) -> bool:
        return self._pools.get(pool.spec) is pool

    def discard(self, pool: Pool, gently: bool = True) -> None:
        self._pools.pop(pool.spec).close(gently)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            self.discard(pool)
        while self._arenas:
            self._arenas.pop().close()

    def close_at_exit(self) -> None:
        # If a daemon thread is still in a call, its workers end with this process.
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close_descriptors(self) -> None:
        for pool in self._pools.values():
            pool.close_descriptors()
        while self._arenas:
            self._arenas.pop().close()


current = PoolCache()
# A forked child must not collect its parent's `Popen` objects, which would warn.
_inherited: list[PoolCache] = []


def _start_over() -> None:
    global current
    current.close_descriptors()
    _inherited.append(current)
    current = PoolCache()


os.register_at_fork(after_in_child=_start_over)
atexit.register(lambda: current.close_at_exit())
