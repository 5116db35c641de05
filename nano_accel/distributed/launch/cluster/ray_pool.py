"""A pool of Ray actors, which the caller drives as it drives subprocesses."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from nano_accel.config.flags import Config
from nano_accel.distributed.ddp.transfer.messages import Call
from nano_accel.distributed.launch import caller, pool, warm
from nano_accel.distributed.launch.cluster import ray_placement, remote
from nano_accel.distributed.launch.cluster.ray_actor import START_SECONDS, Actor, Endpoint
from nano_accel.distributed.launch.cluster.ray_member import Placed, RayMember
from nano_accel.distributed.launch.cluster.ray_placement import ray
from nano_accel.distributed.launch.cluster.variables import RankInfo
from nano_accel.distributed.launch.member import readable
from nano_accel.engine.job import Job
from nano_accel.errors import WorkerError

# Idle actors hold CPUs that other Ray tasks may be waiting for.
IDLE_SECONDS = 30.0
_latest: RayPool | None = None


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    pool.check_allowed()
    try:
        return caller.run(job, function, args, kwargs, RayPoolSpec.of(job.config))
    finally:
        if _latest is not None:
            _latest.end_when_idle()


class RayPoolSpec(pool.PoolSpec):
    """Ray does not pin, so only the length of each list of cores counts."""

    may_shrink: bool
    timeout: float | None

    @classmethod
    def of(cls, config: Config) -> Self:
        ray_placement.connect()
        cores = config.cpu_for_each_process or cls.even_shares(config.num_processes)
        spec = cls(cores, "ray", config.process_group_backend, False, cls is not RayPoolSpec)
        spec.may_shrink, spec.timeout = config.cpu_for_each_process is None, config.timeout
        ray_placement.check_size([*map(len, cores[spec.is_split :])], config.timeout)
        return spec

    @staticmethod
    def even_shares(count: int) -> tuple[tuple[int, ...], ...]:
        return (tuple(range(ray_placement.even_share(count) or 1)),) * count

    def start(self) -> RayPool:
        global _latest
        if _latest is not None and warm.current.holds(_latest):
            warm.current.discard(_latest)  # it holds the CPUs
        _latest = self.make()
        return _latest

    def make(self) -> RayPool:
        return RayPool(self)


class RayPool(pool.Pool):
    spec: RayPoolSpec

    def _start(self) -> None:
        self._reserve(self.spec.cores)

    def _reserve(self, of_actors: tuple[tuple[int, ...], ...]) -> None:
        self._placement: Any = None
        self._timer: threading.Timer | None = None
        self._digests: tuple[int, list[bytes]] = 0, []
        self._actors: list[RayMember] = []
        self._session, self.pinned, spec = ray_placement.session(), False, self.spec
        wanted = [len(cores) for cores in of_actors]
        self._placement, cpus = ray_placement.reserve(wanted, spec.may_shrink, spec.timeout)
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
        endpoints: list[Endpoint] = ray.get(opening, timeout=START_SECONDS)
        secret, hosts = secrets.token_hex(16), [endpoint.host for endpoint in endpoints]
        for rank, (actor, endpoint) in enumerate(zip(actors, endpoints, strict=True)):
            rank_info = RankInfo(
                rank, len(endpoints), endpoints[0].address, endpoints[0].store_port, True
            )
            serving = actor.serve.remote(rank_info, secret, self.spec.backend)
            digests_of = self._digests_of if hosts.index(endpoint.host) == rank else None
            member = RayMember(
                rank, Placed(actor, serving, endpoint, cpus[rank]), secret, digests_of
            )
            self._actors.append(member)
            self.members.append(member)
            self._descriptors.push(member.descriptors)

    def _actor(self, rank: int, cpus: int) -> Any:
        # Sets of strings must have one order in all the workers.
        variables = {"PYTHONHASHSEED": self.spec.environment(rank)["PYTHONHASHSEED"]}
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        placed = strategy(self._placement, rank)
        return (
            ray.remote(Actor)
            .options(num_cpus=cpus, scheduling_strategy=placed, runtime_env={"env_vars": variables})
            .remote()
        )

    def _digests_of(self, call: Call, arena: int) -> list[bytes]:
        if self._digests[0] != call.number:
            size = max((span.offset + span.length for span in call.spans), default=0)
            self._digests = call.number, remote.digests(arena, size)
        return self._digests[1]

    def wait_until_ready(self) -> None:
        while not self.group_name and len(readable(self.members, 0)) < len(self.members):
            for member in self._actors:
                if member.has_failed():
                    raise WorkerError(f"The workers could not start. {member.exit_message()}")
            time.sleep(0.02)
        super().wait_until_ready()

    def begin_call(self) -> None:
        self.calls_made += 1

    def abandon(self) -> None:
        """The workers detect a death on their own TCP transport."""

    def is_current(self) -> bool:
        return self._session == ray_placement.session() and super().is_current()

    def end_when_idle(self) -> None:
        kept, calls = warm.current, self.calls_made

        def end() -> None:
            with kept.exclusive():
                if kept.holds(self) and self.calls_made == calls:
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
