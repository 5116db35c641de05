"""The worker processes of split mode. The caller is worker 0, so they have the ranks from 1."""

from __future__ import annotations

import os

from nano_accel.config.flags import Config
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch import claims, limits, pool
from nano_accel.distributed.launch.member import Member
from nano_accel.distributed.split.rows import Rows
from nano_accel.system import cpus

_ENTRY = "split.worker"


class SplitPoolSpec(pool.PoolSpec):
    exchange = "shared memory"

    @classmethod
    def of(cls, config: Config) -> SplitPoolSpec:
        limits.check(config.num_processes)
        return cls(*pool.PoolSpec.of(config)._replace(backend=None, is_split=True))

    def start(self) -> SplitPool:
        return SplitPool(self)


class SplitPool(pool.Pool):
    spins = False
    # The caller's end of the pipes through which the workers take turns in a sum.
    outbox: int | None = None

    def __init__(self, spec: pool.PoolSpec) -> None:
        self.channels: list[Channel] = []
        # The keys of the stages that the workers have.
        self.stages: set[int] = set()
        super().__init__(spec)

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *(member.process.pid for member in self.members)]

    def on_idle(self) -> None:
        """A call has given it back."""

    def _start(self) -> None:
        size = len(self.spec.cores)
        cores = self.cores = self._descriptors.enter_context(claims.claimed(self.spec.choose))
        every = [core for own in cores for core in own]
        self.spins = len(set(every)) == len(every) <= (cpus.quota() or len(every))
        pipes = [os.pipe() for _ in range(1, size)]
        for end in (end for pipe in pipes for end in pipe):
            self._descriptors.callback(os.close, end)
        self.outbox = pipes[0][1]
        for rank in range(1, size):
            member = Member(rank, self.spec.starter, self.spec.environment(rank), _ENTRY)
            self.members.append(member)
            self.channels.append(member.calls)
            self._descriptors.push(member.descriptors)
            ends = [pipes[rank - 1][0], *(outbox for _, outbox in pipes[rank:][:1])]
            member.send((Rows(rank, size), cores[rank], self.spins), [member.log, *ends])
