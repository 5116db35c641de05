"""Attaches the `sparsity` flag's algorithm, and steps it through the job's hooks.

An algorithm's own hooks would slow the gradients' all-reduce and stop fused steps, so they are
off during the call. They are back afterwards, and a plain loop can go on from there.
"""

from __future__ import annotations

import contextlib
import copy
import functools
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
from nano_accel.sparse import SparsityAlgorithm, attachment, configure, execution, links
from nano_accel.sparse.masked import unhook


class Sparsity(Pass):
    name = "sparsity"

    def is_requested(self, config: Config) -> bool:
        return config.sparsity is not None

    def check(self, config: Config) -> None:
        configure(config.sparsity)

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        driver = _Driver(job)
        try:
            driver.start()
            job.on_model.append(driver.take_in)
            with job.reporting_use(
                self.name, "no model was masked" if driver.asked else "not asked for"
            ):
                yield driver.description()
        finally:
            driver.stop()
            if self.name in job.report.applied:
                job.report.applied[self.name] = driver.description()


class _Driver:
    """It keeps no model alive: the model holds its algorithm."""

    def __init__(self, job: Job) -> None:
        self._job, self.asked = job, job.config.sparsity is not None
        self._in_backward = False
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Passes may be applied again within a call, and must not undo its `finalize` or `attach`.
        self._settled: weakref.WeakSet[nn.Module]
        self._settled = vars(job).setdefault("_sparsity_settled", weakref.WeakSet())
        # With whether this driver has taken its hooks off. Another thread's may have.
        self._algorithms: weakref.WeakKeyDictionary[SparsityAlgorithm, bool]
        self._algorithms = weakref.WeakKeyDictionary()
        self._described: dict[str, None] = {}
        self._layers = execution.Layers(is_alone=job.group is None)

    @property
    def algorithms(self) -> list[SparsityAlgorithm]:
        return [*self._algorithms]

    def description(self) -> str:
        return ", ".join(self._described) or "masks from the first step on"

    def start(self, is_early: bool = True) -> None:
        job = self._job
        if self.asked:
            self._hook()
        learning = [m for m in job.modules if any(p.requires_grad for p in m.parameters())]
        # Among several models, only an optimizer tells the pupil from a teacher or an average.
        self._take(learning if is_early and len(learning) == 1 and not job.optimizers else [])
        for optimizer in job.optimizers:
            self._meet(optimizer)

    def take_in(self, model: nn.Module, is_early: bool) -> None:
        if self._job.group is None and (self.asked or attachment.within(model)):
            self.start(is_early)

    def stop(self) -> None:
        for name in execution.OFFERS:
            self._job.hooks.calls.refinements.pop(name, None)
        for algorithm, is_ours in [*self._algorithms.items()]:
            if is_ours:
                _release(algorithm)

    def _hook(self) -> None:
        hooks = self._job.hooks
        if Order.SPARSITY not in hooks.steps:
            hooks.backward.add(Order.SPARSITY, self.backward)
            hooks.steps.add(Order.SPARSITY, self.step)
            for name, offer in execution.OFFERS.items():
                hooks.calls.refinements[name] = functools.partial(self._layers.refine, offer)

    def backward(self, proceed: Proceed, request: Request) -> Any:
        if not request.accumulates:
            with execution.masking(()):
                return proceed(request)
        if self._in_backward:
            return proceed(request)
        layers = [masked for algorithm in self.algorithms for masked in algorithm._all()]
        for masked in layers:
            masked.before_backward()
        self._in_backward = True
        try:
            with execution.masking(layers):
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
            if self.asked and not (self.algorithms or self._settled):
                self._job.warn(
                    "sparsity found no model to mask, so training is dense. Pass the model as an "
                    "argument, or give it to `nano_accel.setup`."
                )
        own = [link.algorithm for link in links.of(optimizer) if link.algorithm in self.algorithms]
        for algorithm in own:
            algorithm._before_step(optimizer)
        # A closure may change the masks.
        layers = [] if has_closure else [m for each in own for m in each.masked(optimizer)]
        with execution.skipping_pruned(optimizer, layers):
            yield
        for algorithm in own:
            algorithm._after_step(optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        trained = [m for m in self._job.modules if not held.isdisjoint(map(id, m.parameters()))]
        self._take(trained)
        for algorithm in self.algorithms if self.asked else ():
            if algorithm.masked(optimizer) and not links.exists(algorithm, optimizer):
                attachment.attach(algorithm, optimizer)

    def _take(self, trained: list[nn.Module]) -> None:
        for model in trained if self.asked else ():
            if model not in self._settled and not any(
                map(nn.parameter.is_lazy, model.parameters())
            ):
                self._mask(model)
                self._settled.add(model)
        for model in self._job.modules:
            for algorithm in attachment.within(model):
                self._layers.add(algorithm.masked())
                if algorithm not in self._algorithms:
                    self._hook()
                    self._algorithms[algorithm] = algorithm not in links.driven
                    self._described[_describe(algorithm)] = None
                    self._job.report.count(Sparsity.name)
                    _drive(algorithm)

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


def _drive(algorithm: SparsityAlgorithm) -> None:
    links.driven.add(algorithm)
    for masked in algorithm._all():
        unhook(masked.parameter)
    for link in links.to(algorithm):
        link.unhook()


def _release(algorithm: SparsityAlgorithm) -> None:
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
