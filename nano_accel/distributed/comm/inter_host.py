"""Asynchronous collectives between the hosts' leader ranks, through gloo or oneCCL."""

from __future__ import annotations

import ctypes
import datetime
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nano_accel.distributed.comm import ccl
from nano_accel.errors import WorkerError

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_CONNECT = datetime.timedelta(seconds=25)
# The ranks detect deaths and enforce the user's `timeout`, so gloo's own must never come first.
_NEVER = datetime.timedelta(days=7)


class InterHostGroup:
    def __init__(self, backend: str, store: Any, host: int, hosts: int, interface: str) -> None:
        self.backend = backend
        # Collectives started since `connect`, or None if it must be called.
        self.started: int | None = None
        self._store, self._host, self._hosts, self._interface = store, host, hosts, interface
        self._group: Any = None

    def connect(self, name: str) -> None:
        """All the hosts call this together, with a new name. The user's own group is left alone."""
        self.started, store = None, dist.PrefixStore(name, self._store)
        try:
            self._group = self._ccl(store) if self.backend == "ccl" else self._gloo(store)
        except RuntimeError as error:
            raise WorkerError(
                f"The hosts could not connect through {self.backend} on {self._interface}: {error}"
                "\nLet them reach each other on every TCP port, or set GLOO_SOCKET_IFNAME."
            ) from error
        # Its destructor would wait for a collective with a dead host, and the process not end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self.started = 0

    def all_reduce(self, tensor: Tensor) -> Any:
        """Starts an in-place sum, and gives its `Work` handle."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._start(self._group.allreduce, real, dist.AllreduceOptions())

    def broadcast(self, data: Tensor, host: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = host
        return self._start(self._group.broadcast, data, options)

    def _start(self, operation: Any, tensor: Tensor, options: Any) -> Any:
        assert self.started is not None
        options.timeout = _NEVER
        count, self.started = self.started, None
        work = operation([tensor], options)
        self.started = count + 1
        return work

    def _gloo(self, store: Any) -> Any:
        # By itself gloo listens where the host's name leads, which is often loopback.
        before = os.environ.get(INTERFACE_VARIABLE)
        os.environ[INTERFACE_VARIABLE] = self._interface
        try:
            return dist.ProcessGroupGloo(store, self._host, self._hosts, _CONNECT)
        finally:
            del os.environ[INTERFACE_VARIABLE]
            os.environ.update({} if before is None else {INTERFACE_VARIABLE: before})

    def _ccl(self, store: Any) -> Any:
        ccl.require()
        if dist.is_initialized():
            return dist.new_group(backend="ccl")
        dist.init_process_group("ccl", store=store, rank=self._host, world_size=self._hosts)
        return dist.group.WORLD
