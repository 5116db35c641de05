"""Attaches the `sparsity` flag's algorithm, and steps it through the job's hooks.

An algorithm's own hooks would slow the gradients' all-reduce and stop fused steps, so they are
off during the call. They are back afterwards, and a plain loop can go on from there.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Pass
from nano_accel.sparse import SparsityAlgorithm, attachment, configure, links
from nano_accel.sparse.masked import unhook


class Sparsity(Pass):
    name = "sparsity"

    def is_requested(self, config: Config) -> bool:
        return config.sparsity is not None

    def check(self, config: Config) -> None:
        configure(config.sparsity)

    def skip_reason(self, job: Job) -> str | None:
        wanted = self.is_requested(job.config) or any(map(attachment.within, job.modules))
        return None if wanted else "not asked for"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with contextlib.ExitStack() as stack:
            driver = _Driver(job, stack)
            job.hooks.backward.add(Order.SPARSITY, driver.backward)
            job.hooks.steps.add(Order.SPARSITY, driver.step)
            yield ", ".join(map(_describe, driver.algorithms)) or "masks from the first step on"


class _Driver:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self._job, self._stack = job, stack
        self._asked = job.config.sparsity is not None
        self._in_backward = False
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Passes may be applied again within a call, and must not undo its `finalize` or `attach`.
        self._settled: set[nn.Module] = vars(job).setdefault("_sparsity_settled", set())
        self.algorithms: list[SparsityAlgorithm] = []
        learning = [m for m in job.modules if any(p.requires_grad for p in m.parameters())]
        # Among several models, only an optimizer tells the pupil from a teacher or an average.
        self._take(learning if len(learning) == 1 and not job.optimizers else [])
        for optimizer in job.optimizers:
            self._meet(optimizer)

    def backward(self, proceed: Proceed, request: Request) -> Any:
        if self._in_backward or not request.accumulates:
            return proceed(request)
        layers = [masked for algorithm in self.algorithms for masked in algorithm._all()]
        for masked in layers:
            masked.before_backward()
        self._in_backward = True
        try:
            result = proceed(request)
        finally:
            self._in_backward = False
        for masked in layers:
            masked.after_backward()
        return result

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        if optimizer not in self._met:
            self._meet(optimizer)
            self._met.add(optimizer)
            if self._asked and not (self.algorithms or self._settled):
                self._job.warn(
                    "sparsity found no model to mask, so training is dense. Pass the model as an "
                    "argument, or give one that the function makes to `nano_accel.setup`."
                )
        own = [link.algorithm for link in links.of(optimizer) if link.algorithm in self.algorithms]
        for algorithm in own:
            algorithm._before_step(optimizer)
        yield
        for algorithm in own:
            algorithm._after_step(optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        trained = [m for m in self._job.modules if not held.isdisjoint(map(id, m.parameters()))]
        self._take(trained)
        for algorithm in self.algorithms if self._asked else ():
            if algorithm.masked(optimizer) and not links.exists(algorithm, optimizer):
                attachment.attach(algorithm, optimizer)

    def _take(self, trained: list[nn.Module]) -> None:
        for model in trained if self._asked else ():
            if model not in self._settled and not any(
                map(nn.parameter.is_lazy, model.parameters())
            ):
                self._mask(model)
                self._settled.add(model)
        for model in self._job.modules:
            for algorithm in attachment.within(model):
                if algorithm not in self.algorithms:
                    self.algorithms.append(algorithm)
                    self._stack.enter_context(_driven(algorithm))

    def _mask(self, model: nn.Module) -> None:
        job, algorithm = self._job, configure(self._job.config.sparsity)
        if any(_same_settings(algorithm, present) for present in attachment.within(model)):
            return
        if any(member._model is not None for member in algorithm._members()):
            algorithm = _unattached_copy(algorithm)
        with torch.random.fork_rng(devices=[]):
            if job.group is not None and not job.group.alone:  # whole batches part the generators
                torch.set_rng_state(
                    job.group.broadcast_object(torch.get_rng_state(), "drawing masks")
                )
            for note in attachment.attach(algorithm, model):
                job.warn(note)


@contextlib.contextmanager
def _driven(algorithm: SparsityAlgorithm) -> Iterator[None]:
    links.driven.add(algorithm)
    for masked in algorithm._all():
        unhook(masked.parameter)
    for link in links.to(algorithm):
        link.unhook()
    try:
        yield
    finally:
        links.driven.discard(algorithm)
        for masked in algorithm._all():
            masked.hook(masked.parameter)
        for link in links.to(algorithm):
            link.hook()


def _same_settings(first: SparsityAlgorithm, second: SparsityAlgorithm) -> bool:
    def settings(algorithm: SparsityAlgorithm) -> list[Any]:
        return [(type(each).__qualname__, each._settings) for each in algorithm._members()]

    return first is second or settings(first) == settings(second)


def _unattached_copy(algorithm: SparsityAlgorithm) -> SparsityAlgorithm:
    """For a further model, when the flag is an algorithm that already has one."""
    parts = [algorithm, *algorithm._members()]
    blank: dict[int, Any] = {id(x): None for each in parts for x in (each._model, each._loading)}
    return copy.deepcopy(algorithm, blank | {id(each._masked): () for each in parts})


def _describe(algorithm: SparsityAlgorithm) -> str:
    return f"{type(algorithm).__name__} masks on {len(algorithm.masked())} parameters"
