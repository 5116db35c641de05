"""A pool of Ray actors, which the caller drives as it drives subprocesses."""

from __future__ import annotations

import contextlib
import secrets
import select
import socket
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from nano_accel.comm.links import watch
from nano_accel.errors import WorkerError
from nano_accel.job import Job
from nano_accel.launch import caller, channel, pool, warm
from nano_accel.launch.cluster import ray_placement, remote
from nano_accel.launch.cluster.ray_actor import START_SECONDS, Actor, Door
from nano_accel.launch.cluster.ray_placement import ray
from nano_accel.launch.cluster.variables import Seat

# Idle actors hold CPUs that other Ray tasks may be waiting for.
IDLE_SECONDS = 30.0
# Less than the workers give each other, so that the caller is the first to know of a lost node.
_SILENCE_SECONDS = 7
_ENDED, _SILENT = "ended", "silent"
_latest: RayPool | None = None


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    pool.check_allowed()
    ray_placement.connect()
    config, chosen = job.config, job.config.cpu_for_each_process
    each = tuple(range(ray_placement.even_share(config.num_processes) or 1))
    kind = RayKind(chosen or (each,) * config.num_processes, "ray", config.process_group_backend)
    kind.may_shrink, kind.timeout = chosen is None, config.timeout
    try:
        return caller.run(job, function, args, kwargs, kind)
    finally:
        if _latest is not None:
            _latest.end_when_idle()


class RayKind(pool.Kind):
    """Ray does not pin, so only the length of each list of cores counts."""

    may_shrink: bool
    timeout: float | None

    def start(self) -> RayPool:
        global _latest
        if _latest is not None and _latest.usable:
            warm.current.discard(_latest)  # it holds the CPUs
        _latest = RayPool(self)
        return _latest


class RayMember(pool.Member):
    def __init__(self, owner: RayPool, rank: int, door: Door, secret: str, serving: Any) -> None:
        self.rank, self._pool, self._door, self._serving = rank, owner, door, serving
        self.leads = all(other._door.host != door.host for other in owner.own_members)
        self._words = b""
        self._status: str | None = None
        with contextlib.ExitStack() as stack:
            ends = []
            for _ in range(3):
                end = socket.create_connection((door.address, door.port), 2 * _SILENCE_SECONDS)
                ends.append(stack.enter_context(channel.own(watch(end, _SILENCE_SECONDS))))
                end.sendall(secret.encode())
            self.descriptors = stack.pop_all()
        self._lifeline = ends[0]
        self.calls: remote.CallerEnd = remote.CallerEnd(ends[1])
        self.control = remote.CallerEnd(ends[2])
        self.process: Any = types.SimpleNamespace(status=self._listen)

    def tell(self, message: Any, descriptors: list[int]) -> None:
        sent, returned, *_ = descriptors
        if self.rank == 0:
            size = max((span.offset + span.length for span in message.spans), default=0)
            self._pool.marks = remote.digests(sent, size)
        call = message._replace(threads=min(message.threads, len(self._pool.cores[self.rank])))
        try:
            self.calls.send_call(call, sent, returned, self._pool.marks if self.leads else None)
        except (ConnectionError, EOFError):
            # Its neighbours would run on a torn arena, so the call goes no further.
            raise WorkerError(f"The call could not be sent. {self.obituary()}") from None

    def stack(self) -> str:
        self._words = b""
        with contextlib.suppress(OSError):
            self._lifeline.send(b"?")
        self._listen(1.0)
        time.sleep(0.1)
        self._listen()
        words, self._words = self._words, b""
        return self._as_stack(words.decode(errors="replace"))

    def kill(self) -> None:
        self._pool.kill(self.rank)
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._listen(1.0)

    def obituary(self) -> str:
        self._listen(1.0)
        how = "has ended"
        if self._status is _SILENT:
            how = f"is lost: its node has not answered for {_SILENCE_SECONDS} s"
        reason = self._words.decode(errors="replace").strip() or self._pool.reason(self._serving)
        self.kill()
        said = f" {reason[-4000:]}" if reason else ""
        return f"Worker {self.rank}, a Ray actor on {self._door.address}, {how}.{said}"

    def has_failed_to_start(self) -> bool:
        return bool(ray.wait([self._serving], timeout=0)[0])

    def _listen(self, seconds: float = 0.0) -> Any:
        """None while the actor lives."""
        poll = select.poll()
        if self._status is None and self._lifeline.fileno() >= 0:
            poll.register(self._lifeline, select.POLLIN)
        while self._status is None and poll.poll(seconds * 1000):
            seconds = 0.0
            try:
                more = self._lifeline.recv(1 << 16)
                self._words, self._status = self._words + more, None if more else _ENDED
            except OSError as error:
                self._status = _ENDED if isinstance(error, ConnectionError) else _SILENT
        return self._status


class RayPool(pool.Pool):
    kind: RayKind

    def _start(self) -> None:
        self.own_members: list[RayMember] = []
        self.marks: list[bytes] = []
        self._actors: list[Any] = []
        self._placement: Any = None
        self._timer: threading.Timer | None = None
        self._session, self.pinned, kind = ray_placement.session(), False, self.kind
        wanted = [len(cores) for cores in kind.cores]
        self._placement, cpus = ray_placement.reserve(wanted, kind.may_shrink, kind.timeout)
        self.cores = tuple(tuple(range(count)) for count in cpus)
        try:
            self._actors += (self._actor(rank, count) for rank, count in enumerate(cpus))
            opening = [actor.open.remote(rank) for rank, actor in enumerate(self._actors)]
            doors: list[Door] = ray.get(opening, timeout=START_SECONDS)
            secret, first = secrets.token_hex(16), doors[0]
            for rank, (actor, door) in enumerate(zip(self._actors, doors, strict=True)):
                seat = Seat(rank, len(doors), first.address, first.store_port, True)
                serving = actor.serve.remote(seat, secret, kind.backend)
                self.own_members.append(RayMember(self, rank, door, secret, serving))
                self.members.append(self.own_members[-1])
                self._descriptors.push(self.members[-1].descriptors)
        except (ray.exceptions.RayError, OSError) as error:
            raise WorkerError(
                f"The Ray actors could not start: {error}\nEvery node needs nano_accel and torch, "
                "and this process must reach the nodes directly, not through Ray Client."
            ) from error

    def _actor(self, rank: int, cpus: int) -> Any:
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        # Sets of strings must have one order in all the workers.
        variables = {"PYTHONHASHSEED": self.kind.environment(rank)["PYTHONHASHSEED"]}
        return ray.remote(
            num_cpus=cpus,
            max_restarts=0,
            scheduling_strategy=strategy(self._placement, rank),
            runtime_env={"env_vars": variables},
        )(Actor).remote()

    def wait_until_ready(self) -> None:
        """An actor whose `serve` has raised lives on, so its sockets would never say so."""
        while not self.exchange and len(pool.readable(self.members, 0)) < len(self.members):
            for member in self.own_members:
                if member.process.status() is not None or member.has_failed_to_start():
                    raise WorkerError(f"The workers could not start. {member.obituary()}")
            time.sleep(0.02)
        super().wait_until_ready()

    def begin_call(self) -> None:
        self.calls_made += 1

    def abandon(self) -> None:
        """The workers hear of a death on their own links."""

    def is_current(self) -> bool:
        return self._session == ray_placement.session() and super().is_current()

    def kill(self, rank: int) -> None:
        if self._session == ray_placement.session():
            ray.kill(self._actors[rank])

    def reason(self, serving: Any) -> str:
        """What Ray knows of an actor's end, if it says so soon."""
        try:
            if self._session == ray_placement.session():
                ray.get(serving, timeout=1)
        except ray.exceptions.GetTimeoutError:
            pass
        except ray.exceptions.RayError as error:
            return f"Ray says: {error}"
        return ""

    def end_when_idle(self) -> None:
        kept, calls = warm.current, self.calls_made

        def end() -> None:
            with kept.turn():
                if self.usable and self.calls_made == calls:
                    kept.discard(self)

        if self._timer is not None:
            self._timer.cancel()
        if self.usable:
            self._timer = threading.Timer(IDLE_SECONDS, end)
            self._timer.daemon = True
            self._timer.start()

    def close(self, gently: bool = True) -> None:
        try:
            super().close(gently)
        finally:
            if self._timer is not None:
                self._timer.cancel()
            if self._placement is not None and self._session == ray_placement.session():
                ray_placement.release(self._placement)  # which ends any actor in it
