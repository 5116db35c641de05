"""Collectives through gloo or oneCCL, for the ranks of one host, over the loopback interface."""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist
from torch import Tensor

from nano_accel.distributed.comm import ccl
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.transport import Transport

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class GlooGroup(Group):
    """Each collective starts with a barrier on the transport: gloo's waits can't be cancelled."""

    def __init__(self, transport: Transport, rendezvous: str, backend: str = "gloo") -> None:
        super().__init__(transport)
        self.name = backend
        if backend == "ccl":
            ccl.require()
        store = dist.FileStore(rendezvous, self.size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def _all_gather(self, parts: list[Tensor], purpose: str) -> None:
        self._check_sizes(purpose, parts)
        with self.shielded(), self.transport.waiting():
            for rank, part in enumerate(parts):
                if len(part):
                    dist.broadcast(part.view(torch.uint8), rank)

    def _all_reduce(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        total = torch.cat(tensors)
        self._check_sizes(purpose, tensors)
        with self.shielded(), self.transport.waiting():
            dist.all_reduce(total)
        if scale != 1:
            total *= scale
        for tensor, part in zip(tensors, total.split([len(t) for t in tensors]), strict=True):
            tensor.copy_(part)
