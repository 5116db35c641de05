"""Runs a model on this worker's shard of the batch, according to a plan."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import operations, reductions, rng_calls, sync_batch_norm
from nano_accel.distributed.split.plan import Output, Plan, Refusal, Site, Step
from nano_accel.distributed.split.rows import Layout, Rows, replicated
from nano_accel.distributed.split.shared_outputs import SharedOutputs
from nano_accel.engine.job import Join
from nano_accel.errors import DivergenceError
from nano_accel.hooks.calls import (
    Args,
    Calls,
    Kwargs,
    Proceed,
    WeakTensorSet,
    call_site,
    may_run_again,
)
from nano_accel.hooks.chain import Order
from nano_accel.system import pytree

T = TypeVar("T")

_UNCHECKED = "it does something else each time it is called"
_STEADY = "Make the same operations in every call, or move the varying ones out of the model."


def run_on_all_workers(group: Group, action: Callable[[], T]) -> tuple[T | None, str | None]:
    """Runs `action` on every worker. If it fails on any, all get the first one's reason.

    A worker that fails goes straight to the closing barrier. Those that are still in another
    collective then see another purpose, raise `DivergenceError`, and go there too.
    """
    result, reason = None, None
    try:
        result = action()
    except DivergenceError:
        reason = ""
    except Refusal as refusal:
        reason = str(refusal)
    except Exception as error:
        reason = (
            f"on a part of the batch it raises {type(error).__name__}: {str(error):.300}\n"
            "Let it take any batch size, and give it each sample's data as a row of a tensor."
        )
    try:
        reasons = group.barrier("the end of a model call", reason and reason[:1500])
    except DivergenceError:
        reasons = group.barrier("the end of a model call", (reason or "")[:1500])
    if all(reason is None for reason in reasons):
        return result, None
    return None, next(filter(None, reasons), f"the workers ran other operations.\n{_STEADY}")


class ShardedCall:
    """One call. It tracks which tensors are shards, and all-reduces what spans the batch."""

    def __init__(self, calls: Calls, rows: Rows, plan: Plan) -> None:
        self.calls, self.rows, self.plan = calls, rows, plan
        # Right after a check, code that only other passes reach is taken on trust.
        self.trusting = False
        self.exact_random = True
        # With sync_batchnorm=False, collects the running statistics that now differ by worker.
        self.own_statistics: dict[int, Tensor] | None = None
        self.marks = WeakTensorSet()
        self.ending: tuple[Output | None, ...] = ()
        self._visits: collections.Counter[Site] = collections.Counter()
        self._last_site: Site | None = None
        self._normalising: sync_batch_norm.Call | None = None
        self._generator = torch.get_rng_state()

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """The model's output for this worker's rows. `gather` all-gathers it."""
        dims = iter(self.plan.dims)
        cut: dict[tuple[int, int | None], Tensor] = {}

        def own(tensor: Tensor) -> Tensor:
            dim = next(dims)
            if (id(tensor), dim) not in cut:  # attention asks whether `query is key`
                cut[id(tensor), dim] = self.local_shard(tensor, dim)
            return cut[id(tensor), dim]

        args, kwargs = pytree.map_tensors(own, (args, kwargs))
        calls = self.calls
        with (
            calls.functions.adding(Order.DATA_PARALLEL, self.track),
            calls.functions.adding(Order.SYNC_BATCH_NORM, self._normalise),
        ):
            output = proceed(module, args, kwargs)
        self._expect_no_rng_call()
        self.end(pytree.tensors(output, objects=True))
        return output

    def gather(self, output: Any, outputs: SharedOutputs | None = None) -> Any:
        places, whole = iter(self.ending), {}

        def complete(tensor: Tensor) -> Tensor:
            place = next(places)
            if id(tensor) not in whole and place is not None:
                rows = self.rows
                whole[id(tensor)] = (
                    outputs.gather(rows, tensor, place) if outputs else rows.gather(tensor, *place)
                )
            return whole.setdefault(id(tensor), tensor)

        return pytree.map_tensors(complete, output, objects=True)

    def local_shard(self, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            has_history = tensor.grad_fn is not None and torch.is_grad_enabled()
            return replicated(tensor, self.rows.group) if has_history else tensor
        part = self.rows.slice(tensor, Layout(dim))
        self.marks.add(part)
        return part

    def track(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in operations.METADATA_OPS:
            return proceed(function, args, kwargs)
        marks = self.marks
        given = [t for t in operations.read_operands(function, args, kwargs) if t in marks]
        site = call_site(), function, bool(given)
        self._normalising = sync_batch_norm.training_call(function, args, kwargs) if given else None
        try:
            step, output = self.step(site, given, proceed, args, kwargs)
        finally:
            self._normalising = None
        if step.gives_rows:
            self._last_site = site
            for tensor in operations.results(function, args, output):
                marks.add(tensor)
        return output

    def step(
        self, site: Site, given: list[Tensor], proceed: Proceed, args: Args, kwargs: Kwargs
    ) -> tuple[Step, Any]:
        steps = self.plan.steps.get(site)
        if steps is None:
            if not self.trusting:
                raise Refusal(_UNCHECKED, _STEADY)
            steps = self.plan.steps[site] = (Step(bool(given)),)
        step = steps[0]
        if len(steps) > 1:
            step = steps[self._visits[site] % len(steps)]
            self._visits[site] += 1
        if step.spans_batch:
            return step, self.reduce_over_workers(proceed, site[1], args, kwargs)
        if not step.rng:
            return step, proceed(site[1], args, kwargs)
        own = all(call.layout is not None and not call.own_generator for call in step.rng)
        inexact = own and not self.exact_random
        with self.rng_context(
            self._per_rank_seed() if inexact else rng_calls.FullBatchRng(self.rows, step.rng)
        ):
            return step, proceed(site[1], args, kwargs)

    def end(self, outputs: list[Tensor]) -> None:
        if any(count % len(self.plan.steps[site]) for site, count in self._visits.items()):
            raise Refusal(_UNCHECKED, _STEADY)
        key = self.ending_key(outputs)
        if self.trusting and len(outputs) == len(self.plan.latest_ending):
            self.plan.endings.setdefault(key, self.plan.latest_ending)
        if key not in self.plan.endings:
            raise Refusal(_UNCHECKED, _STEADY)
        self.ending = self.plan.endings[key]
        for tensor, place in zip(outputs, self.ending, strict=True):
            if place is not None:
                self.rows.whole_shape(tensor.shape, place.layout)

    def ending_key(self, outputs: list[Tensor]) -> Any:
        return self._last_site, tuple(tensor.dim() for tensor in outputs)

    def reduce_over_workers(
        self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        _refuse_if_recomputed("a reduction over the batch")
        return reductions.over_workers(proceed, function, args, kwargs, self.rows.group)

    @contextlib.contextmanager
    def rng_context(self, context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        _refuse_if_recomputed("an RNG call")
        self._expect_no_rng_call()
        with context:
            yield
        self._generator = torch.get_rng_state()

    @property
    def is_normalising(self) -> bool:
        return self._normalising is not None

    def _expect_no_rng_call(self) -> None:
        if not torch.equal(self._generator, torch.get_rng_state()):
            raise Refusal(
                "it draws random numbers, or sets the seed, where that can't be tracked",
                "Draw with torch's own functions, or pass the numbers as an argument.",
            )

    @contextlib.contextmanager
    def _per_rank_seed(self) -> Iterator[None]:
        seeds = torch.randint(2**62, (self.rows.group.size,))
        shared = torch.get_rng_state()
        torch.default_generator.manual_seed(int(seeds[self.rows.group.rank]))
        try:
            yield
        finally:
            torch.set_rng_state(shared)

    def _normalise(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        call = self._normalising
        if call is None:
            return proceed(function, args, kwargs)
        if self.own_statistics is not None and min(self.rows.counts) > 1:
            running = (call.running_mean, call.running_var)
            self.own_statistics.update((id(t), t) for t in running if t is not None)
            return proceed(function, args, kwargs)
        _refuse_if_recomputed("BatchNorm")
        return sync_batch_norm.over_workers(call, self.rows.group, self.calls, Join())


def _refuse_if_recomputed(what: str) -> None:
    if may_run_again():
        raise Refusal(
            f"it has {what} inside activation checkpointing or a custom autograd function",
            "Move that outside the checkpointed part.",
        )
