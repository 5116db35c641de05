"""A pool of Ray actors, which the caller drives as it drives subprocesses."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from nano_accel.distributed.ddp.transfer.messages import Call
from nano_accel.distributed.launch import caller, pool, warm
from nano_accel.distributed.launch.cluster import ray_placement, remote
from nano_accel.distributed.launch.cluster.ray_actor import START_SECONDS, Actor, Door
from nano_accel.distributed.launch.cluster.ray_member import Placed, RayMember
from nano_accel.distributed.launch.cluster.ray_placement import ray
from nano_accel.distributed.launch.cluster.variables import Seat
from nano_accel.distributed.launch.member import readable
from nano_accel.engine.job import Job
from nano_accel.errors import WorkerError

# Idle actors hold CPUs that other Ray tasks may be waiting for.
IDLE_SECONDS = 30.0
_latest: RayPool | None = None


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    pool.check_allowed()
    ray_placement.connect()
    config, chosen = job.config, job.config.cpu_for_each_process
    each = tuple(range(ray_placement.even_share(config.num_processes) or 1))
    kind = RayKind(chosen or (each,) * config.num_processes, "ray", config.process_group_backend)
    kind.may_shrink, kind.patience = chosen is None, config.timeout
    try:
        return caller.run(job, function, args, kwargs, kind)
    finally:
        if _latest is not None:
            _latest.end_when_idle()


class RayKind(pool.Kind):
    """Ray does not pin, so only the length of each list of cores counts."""

    may_shrink: bool
    patience: float | None

    def start(self) -> RayPool:
        global _latest
        if _latest is not None and _latest.usable:
            warm.current.discard(_latest)  # it holds the CPUs
        _latest = RayPool(self)
        return _latest


class RayPool(pool.Pool):
    kind: RayKind

    def _start(self) -> None:
        self._placement: Any = None
        self._timer: threading.Timer | None = None
        self._marks: tuple[int, list[bytes]] = 0, []
        self._actors: list[RayMember] = []
        self._session, self.pinned, kind = ray_placement.session(), False, self.kind
        wanted = [len(cores) for cores in kind.cores]
        self._placement, cpus = ray_placement.reserve(wanted, kind.may_shrink, kind.patience)
        self.cores = tuple(tuple(range(count)) for count in cpus)
        try:
            self._place(cpus)
        except (ray.exceptions.RayError, OSError) as error:
            raise WorkerError(
                f"The Ray actors could not start: {error}\nEvery node needs nano_accel and torch, "
                "and this process must reach the nodes directly, not through Ray Client."
            ) from error

    def _place(self, cpus: list[int]) -> None:
        actors = [self._actor(rank, count) for rank, count in enumerate(cpus)]
        opening = [actor.open.remote(rank) for rank, actor in enumerate(actors)]
        doors: list[Door] = ray.get(opening, timeout=START_SECONDS)
        secret, hosts = secrets.token_hex(16), [door.host for door in doors]
        for rank, (actor, door) in enumerate(zip(actors, doors, strict=True)):
            seat = Seat(rank, len(doors), doors[0].address, doors[0].store_port, True)
            serving = actor.serve.remote(seat, secret, self.kind.backend)
            marks = self._marks_of if hosts.index(door.host) == rank else None
            member = RayMember(rank, Placed(actor, serving, door, cpus[rank]), secret, marks)
            self._actors.append(member)
            self.members.append(member)
            self._descriptors.push(member.descriptors)

    def _actor(self, rank: int, cpus: int) -> Any:
        # Sets of strings must have one order in all the workers.
        variables = {"PYTHONHASHSEED": self.kind.environment(rank)["PYTHONHASHSEED"]}
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        placed = strategy(self._placement, rank)
        return (
            ray.remote(Actor)
            .options(num_cpus=cpus, scheduling_strategy=placed, runtime_env={"env_vars": variables})
            .remote()
        )

    def _marks_of(self, call: Call, arena: int) -> list[bytes]:
        if self._marks[0] != call.number:
            size = max((span.offset + span.length for span in call.spans), default=0)
            self._marks = call.number, remote.digests(arena, size)
        return self._marks[1]

    def wait_until_ready(self) -> None:
        while not self.exchange and len(readable(self.members, 0)) < len(self.members):
            for member in self._actors:
                if member.has_failed():
                    raise WorkerError(f"The workers could not start. {member.obituary()}")
            time.sleep(0.02)
        super().wait_until_ready()

    def begin_call(self) -> None:
        self.calls_made += 1

    def abandon(self) -> None:
        """The workers hear of a death on their own links."""

    def is_current(self) -> bool:
        return self._session == ray_placement.session() and super().is_current()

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
