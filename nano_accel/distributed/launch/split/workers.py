"""The caller's line to the workers of one accelerated call. It starts them when they are needed.

When anything goes wrong in a round, all of them are ended, so none is left in a wait or writes
late. The next round starts new ones.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nano_accel.distributed.launch import warm
from nano_accel.distributed.launch.pool import PoolSpec
from nano_accel.distributed.launch.split import messages
from nano_accel.distributed.launch.split.messages import Done, Failed, Gather
from nano_accel.distributed.launch.split.pool import SplitPool
from nano_accel.distributed.launch.split.worker import Worker
from nano_accel.distributed.split.team import Abandoned
from nano_accel.engine.job import Job, record_failure
from nano_accel.errors import NanoAccelError
from nano_accel.system import cpus, interrupts, usercode

# After so many deaths in one call, its stages stay in the caller.
_MOST_DEATHS = 8
_START_SECONDS = 120.0


class _Lost(BaseException):
    """It passes through the fallbacks of the caller's own share, as does the next."""


class _Refused(BaseException):
    pass


class Workers:
    """As `Peers`, for the caller's own share."""

    rank = 0

    def __init__(self, job: Job, spec: PoolSpec) -> None:
        self.size = len(spec.cores)
        # Why no round can begin.
        self.obstacle: str | None = None
        self.pool: SplitPool | None = None
        self._job, self._spec, self._deaths = job, spec, 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def round(self) -> Iterator[SplitPool]:
        """Inside, the caller keeps to its own cores. It raises `Abandoned` for any failure."""
        if self.obstacle or not self._lock.acquire(blocking=False):
            raise Abandoned
        threads = torch.get_num_threads()
        try:
            pool = self.pool or self._start()
            # Idle threads that were moved onto one core would take milliseconds to part again.
            pinned = cpus.pinned if len(pool.cores[0]) > 1 else cpus.thread_pinned
            with pinned(pool.cores[0]) if pool.pinned else contextlib.nullcontext():
                torch.set_num_threads(len(pool.cores[0]))
                yield pool
        except BaseException as error:
            interrupts.held(self._give_up, error)
            raise
        finally:
            self._lock.release()
            torch.set_num_threads(threads)

    def send(self, function: Callable[..., Any], args: Sequence[Any], files: Any = ()) -> None:
        """`args` has each worker's arguments, and `files` descriptors for all."""
        assert self.pool is not None
        pickled = {id(own): own for own in args}
        pickled = {key: pickle.dumps((function, own)) for key, own in pickled.items()}
        for place, own in enumerate(args):
            with self._watching(place):
                self.pool.channels[place].send_pickled(pickled[id(own)])
                if files:
                    self.pool.channels[place].send_descriptors(files)

    def results(self) -> list[Any]:
        replies = self._replies(Done)
        for operator, error in (each for reply in replies for each in reply.failed.items()):
            record_failure(self._job, operator, error)
        return [reply.result for reply in replies]

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]:
        assert self.pool is not None
        replies = self._replies(Gather)
        if any(reply.purpose != purpose for reply in replies):
            raise _Refused(f"the workers were not all at {purpose}")
        values = [value, *(reply.value for reply in replies)]
        data = pickle.dumps(values)
        for place, channel in enumerate(self.pool.channels):
            with self._watching(place):
                channel.send_pickled(data)
        return values

    def close(self) -> None:
        """The workers stay warm."""
        with self._lock:
            pass  # another thread's backward may be in a round
        with contextlib.suppress(Abandoned):
            if self.pool is not None:
                with self.round():
                    self.send(Worker.end, [()] * (self.size - 1))
                    self.results()
        pool, self.pool, self.obstacle = self.pool, None, "the accelerated call has ended"
        if pool is not None:
            warm.current.give_back(pool)
            pool.on_idle()

    def _start(self) -> SplitPool:
        job, report = self._job, self._job.report
        try:
            pool: Any = warm.current.borrow(self._spec)
        except NanoAccelError as error:
            if not self._deaths:
                raise
            self._deaths = _MOST_DEATHS
            raise _Lost(str(error)) from None
        self.pool, report.pinned = pool, pool.pinned
        report.cores = [list(cores) for cores in pool.cores]
        self._wait_at_most(job.config.timeout and max(job.config.timeout, _START_SECONDS))
        others = pool.pids, torch.backends.mkldnn.enabled
        config = job.config.for_a_share()
        self.send(Worker.begin, [(config, len(cores), *others) for cores in pool.cores[1:]])
        self.results()
        self._wait_at_most(job.config.timeout)
        pool.group_name = report.exchange
        return pool

    def _wait_at_most(self, seconds: float | None) -> None:
        """By the socket's own limit, so that a user's `TimeoutError` is not taken for it."""
        assert self.pool is not None
        limit = struct.pack("ll", *divmod(round((seconds or 0) * 1e6), 10**6))
        for channel in self.pool.channels:
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                channel.end.setsockopt(socket.SOL_SOCKET, option, limit)

    def _replies(self, kind: type) -> list[Any]:
        """A worker only ever waits for the caller and for lower ranks, so this order is safe."""
        assert self.pool is not None
        timed, found = self._job.hooks.timed or (lambda _, f, *args: f(*args)), []
        for place, channel in enumerate(self.pool.channels):
            with self._watching(place):
                reply = timed("exchange", messages.receive, channel, self.pool.spins)
            if type(reply) is not kind:
                is_failure = isinstance(reply, Failed)
                raise _Refused(reply.cause if is_failure else "the workers took different paths")
            found.append(reply)
        return found

    @contextlib.contextmanager
    def _watching(self, place: int) -> Iterator[None]:
        assert self.pool is not None
        member = self.pool.members[place]
        try:
            yield
        except (EOFError, OSError) as error:
            if _is_from_a_handler(error):
                raise
            if isinstance(error, BlockingIOError):
                raise _Lost(f"Worker {member.rank} did not answer within `timeout`.") from None
            raise _Lost(member.exit_message()) from None

    def _give_up(self, error: BaseException) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close(gently=False)
        if isinstance(error, _Lost):
            self._deaths += 1
            if self._deaths >= _MOST_DEATHS:
                self.obstacle = "its workers kept dying"
            if "a lost worker" not in self._job.warned:
                self._job.warned.add("a lost worker")
                self._job.warn(
                    f"{error}\nNothing is lost: the caller does its share again, and starts new "
                    "workers."
                )
            raise Abandoned from None
        if isinstance(error, _Refused):
            raise Abandoned(str(error)) from None
        if pool is not None and isinstance(error, Exception) and not _is_from_a_handler(error):
            raise Abandoned(f"{type(error).__name__}: {error!s:.300}") from None


def _is_from_a_handler(error: BaseException) -> bool:
    """No other code of the user's runs in a round."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_ours = (usercode.PACKAGE, *torch.__path__, contextlib.__file__, socket.__file__)
    return any(not file.startswith((*is_ours, "<frozen")) for file in files)
