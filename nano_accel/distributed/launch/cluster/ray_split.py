"""Ray actors as the workers of split mode. They share no memory with the caller."""

from __future__ import annotations

import os
import secrets
import socket
from typing import Any

import torch

from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch.cluster import ray_pool
from nano_accel.distributed.launch.cluster.ray_actor import START_SECONDS, Endpoint
from nano_accel.distributed.launch.cluster.ray_member import Placed, RayMember
from nano_accel.distributed.launch.cluster.ray_placement import ray
from nano_accel.distributed.launch.split.pool import SplitPool
from nano_accel.distributed.split.rows import Rows


class RaySplitSpec(ray_pool.RayPoolSpec):
    """Its first list of cores is the caller's, which takes none of Ray's CPUs."""

    exchange = "sockets"

    @staticmethod
    def even_shares(count: int) -> tuple[tuple[int, ...], ...]:
        others = ray_pool.RayPoolSpec.even_shares(count - 1)
        return (others[0][: torch.get_num_threads()], *others)

    def make(self) -> Any:
        return RaySplitPool(self)


class RaySplitPool(ray_pool.RayPool, SplitPool):
    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    def _start(self) -> None:
        self._reserve(self.spec.cores[1:])
        self.cores = (self.spec.cores[0], *self.cores)

    def _place(self, cpus: list[int]) -> None:
        actors, secret = [*map(self._actor, range(len(cpus)), cpus)], secrets.token_hex(16)
        opening = [actor.open.remote(rank) for rank, actor in enumerate(actors, 1)]
        endpoints: list[Endpoint] = ray.get(opening, timeout=START_SECONDS)
        for rank, (actor, endpoint) in enumerate(zip(actors, endpoints, strict=True), 1):
            serving = actor.compute.remote(Rows(rank, len(cpus) + 1), secret)
            member = RayMember(rank, Placed(actor, serving, endpoint, cpus[rank - 1]), secret, None)
            self.members.append(member)
            self._descriptors.push(member.descriptors)
            member.calls.end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.channels.append(Channel(member.calls.end))

    def on_idle(self) -> None:
        self.calls_made += 1
        self.end_when_idle()
