"""Whole-batch mode, as in DDP: each rank trains on its own batches, and gradients are averaged."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from nano_accel import report
from nano_accel.distributed.ddp import renormed_rows, round_robin
from nano_accel.distributed.ddp.gradient_sync import GradientSync
from nano_accel.distributed.split import replicas, sync_batch_norm
from nano_accel.distributed.split.data_parallel import DataParallel
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError
from nano_accel.hooks import backward, loaders, patches
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.hooks.chain import Order
from nano_accel.system import random_state, torch_private
from nano_accel.system.patching import patched


class WholeBatches(DataParallel):
    mode = report.WHOLE_BATCHES

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.gradients = GradientSync(job, self.adopt)
        self._has_sharded_loader = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        group, plain = self.group, DataLoader.__len__

        def length(loader: DataLoader[Any]) -> int:
            keeps_length = group.alone or isinstance(loader.sampler, DistributedSampler)
            return plain(loader) if keeps_length else math.ceil(plain(loader) / group.size)

        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.wrap("utils.data.DataLoader.__len__", lambda _: length))
            for loader in self.job.loaders:
                if isinstance(loader.sampler, DistributedSampler):
                    self._set_sampler_rank(loader.sampler, stack)
            self.job.hooks.backward.add(Order.DATA_PARALLEL, self._backward)
            stack.enter_context(super().attached())
            try:
                yield
            except BaseException:
                self.gradients.forget()
                raise
            self.gradients.flush()

    def _set_sampler_rank(
        self, sampler: DistributedSampler[Any], stack: contextlib.ExitStack
    ) -> None:
        """A sampler made in the caller has the same `rank` in all the workers."""
        samples = len(sampler.dataset) / self.group.size  # type: ignore[arg-type]
        each = math.floor(samples) if sampler.drop_last else math.ceil(samples)
        fields = {"rank": self.group.rank, "num_replicas": self.group.size, "num_samples": each}
        for name, value in {**fields, "total_size": each * self.group.size}.items():
            stack.enter_context(patched(sampler, name, value))

    def start_epoch(self, proceed: loaders.Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
        if self.group.alone:
            return proceed(loader)
        self._has_sharded_loader = True
        self._decorrelate_rngs()
        if isinstance(loader.sampler, DistributedSampler):
            return proceed(loader)
        return round_robin.start_epoch(
            self.group, self.job.join, proceed, loader, self.gradients.flush
        )

    def _decorrelate_rngs(self) -> None:
        """Ranks with the same RNG state would have the same dropout masks and augmentations."""
        fingerprints = self.group.barrier("starting a loader", replicas.rng_checksum())
        if self.group.rank and fingerprints[self.group.rank] == fingerprints[0]:
            random_state.seed(int(torch.randint(2**62, (self.group.size,))[self.group.rank]))

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        modules = torch_private.submodules(module)
        parameters = (p for inner in modules for p in torch_private.own_parameters(inner))
        lazy = [parameter for parameter in parameters if nn.parameter.is_lazy(parameter)]
        if lazy and not self.group.alone:  # so that every rank initialises the same weights
            random_state.put(
                self.group.broadcast_object(random_state.get(), "making lazy parameters")
            )
            output = self._call(proceed, module, args, kwargs, modules)
            self.adopt(lazy)
            self._decorrelate_rngs()
            return output
        return self._call(proceed, module, args, kwargs, modules)

    def _call(self, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs, modules: Any) -> Any:
        calls = self.job.hooks.calls
        if not self.group.alone and any(map(renormed_rows.is_rewritten, modules)):
            proceed = functools.partial(self._renorming, proceed)
        normalises = any(hasattr(inner, "running_mean") for inner in modules)
        if self.group.alone or not (normalises and self.job.config.sync_batchnorm):
            return proceed(module, args, kwargs)
        if calls.is_compiled(module):
            self._warn_of_own_statistics("compiled code")
        normalise = functools.partial(self._normalise, sync_batch_norm.layer_names(modules))
        with calls.functions.adding(Order.SYNC_BATCH_NORM, normalise):
            return proceed(module, args, kwargs)

    def _renorming(self, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
        lookup = functools.partial(renormed_rows.over_workers, self.group, self.job.join)
        with self.job.hooks.calls.functions.adding(Order.DATA_PARALLEL, lookup):
            return proceed(module, args, kwargs)

    def _normalise(
        self, names: dict[int, str], proceed: Proceed, function: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        call = sync_batch_norm.training_call(function, args, kwargs)
        if call is not None and not may_run_again():
            name = names.get(id(call.running_mean)) or names.get(id(call.weight), "no layer")
            batch = sync_batch_norm.WholeBatch(
                name, self.group, self.job.hooks.calls, self.job.join
            )
            return batch.normalise(call.input, **call.options)
        if call is not None:
            self._warn_of_own_statistics("activation checkpointing")
        return proceed(function, args, kwargs)

    def _warn_of_own_statistics(self, where: str) -> None:
        self.job.warn(
            f"BatchNorm inside {where} uses each worker's own statistics. "
            "Pass sync_batchnorm=False if that is fine."
        )

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        if self.group.alone:
            self.gradients.has_run_alone = True
            return proceed(request)
        result, leaves = self.gradients.run(
            proceed, request.scaled(0.0) if self.job.join.is_joined else request
        )
        if leaves is not None and request.accumulates:
            self.gradients.queue_average(self.gradients.matched(leaves, request))
        return result

    def finish(self) -> None:
        self.gradients.flush()
        super().finish()
        if not (self._has_sharded_loader or self.job.loaders):
            raise ConfigError(
                "Whole batches were asked for, but the function read no DataLoader, so every "
                "worker trained on the same data.\nUse a DataLoader, or leave out auto_lr and "
                "split_batches."
            )
