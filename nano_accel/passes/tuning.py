"""Lets the other passes choose by measuring. Without it they take PyTorch's own kernels."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

import torch

from nano_accel.autotune import Tuner, cache
from nano_accel.distributed.comm.group import Group
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.passes import back_off
from nano_accel.passes.interface import Automatic


class Tuning(Automatic):
    name = "tuning"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        if job.group is not None and not job.group.alone and not job.tuner.workers:
            _agree(job.tuner, job.group)
        if _may_back_off(job):
            is_cast = job.config.precision is torch.bfloat16
            order = Order.BACK_OFF_TO_FLOAT32 if is_cast else Order.BACK_OFF
            job.hooks.calls.models.add(order, back_off.BackOff(job, order).call)
        at_once = job.tuner.fixed is None
        with job.tuner.measuring():
            try:
                yield "choices are measured once, and cached" + (
                    "" if at_once else "; the workers share no cache, so new ones hold next call"
                )
            finally:
                job.report.tuned.update(job.tuner.choices)
                job.report.gains.update(back_off.gains(job))


def _may_back_off(job: Job) -> bool:
    """Not where workers must take one path, nor from what a flag has asked for."""
    config = job.config
    is_asked = config.precision == "int16" or config.channels_last is True or config.sparsity
    return job.group is None and not job.is_a_share and not is_asked


def _agree(tuner: Tuner, group: Group) -> None:
    """Workers that share the cache agree through it. Otherwise all follow worker 0's."""
    purpose, own = (
        "agreeing on tuning choices",
        (cache.identity(), socket.gethostname(), os.getpid()),
    )
    notes = group.barrier(purpose, own)
    caches = {identity for identity, _, _ in notes}
    is_shared = len(caches) == 1 and None not in caches
    fixed = None if is_shared else group.broadcast_object(cache.choices(), purpose)
    tuner.share([pid for _, host, pid in notes if host == own[1]], fixed, group.rank == 0)
