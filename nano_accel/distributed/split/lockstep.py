"""Compares a call on a worker's rows with the whole call, one torch function at a time.

Comparing only the outputs would pass an operation that mixes samples behind a zero gate.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split import compare, operations, reductions, rng_calls
from nano_accel.distributed.split.plan import Plan, Refusal, Site, Step
from nano_accel.distributed.split.rows import Layout, Rows, by_sample
from nano_accel.distributed.split.sharded_call import ShardedCall
from nano_accel.distributed.split.trial import Surroundings, is_dense
from nano_accel.hooks.calls import Args, Calls, Kwargs, Proceed, WeakTensorSet
from nano_accel.system import pytree, torch_private

_SAMPLED_VALUES = 1024


class Sample(NamedTuple):
    """A little of one result of the whole call: all of it would take N times plain's memory."""

    shape: Any
    # For each layout that it might have, this worker's first and last row. None is for no layout.
    values: dict[Layout | None, Tensor]


class Seen(NamedTuple):
    function: Any
    samples: list[Sample]
    rng: list[tuple[rng_calls.RngCall, tuple[int, ...]]]


def _thinned(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1].clone()


def _ends(tensor: Tensor, layout: Layout, samples: int, start: int, count: int) -> Tensor:
    rows = by_sample(tensor.detach(), layout, samples)
    return _thinned(rows[start : start + count : max(count - 1, 1)])


class Recording:
    """Watches the whole call."""

    def __init__(self, rows: Rows, surroundings: Surroundings) -> None:
        self.rows, self.surroundings = rows, surroundings
        self.seen: list[Seen] = []
        self.has_custom_backward = False

    def track(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in operations.METADATA_OPS:
            return proceed(function, args, kwargs)
        if operations.runs_backward(function) or torch_private.in_functional_transform():
            raise Refusal("it takes gradients, or uses torch.func, inside its own call")
        self.has_custom_backward |= torch_private.in_custom_function()
        with self.surroundings.journal(), rng_calls.Recorder() as recorder:
            output = proceed(function, args, kwargs)
        samples = [self._sample(tensor) for tensor in operations.results(function, args, output)]
        self.seen.append(Seen(function, samples, recorder.seen))
        return output

    def _sample(self, tensor: Tensor) -> Sample:
        if not is_dense(tensor):
            return Sample(None, {})
        rows = self.rows
        values: dict[Layout | None, Tensor] = {None: _thinned(tensor)}
        for dim, size in enumerate(tensor.shape):
            if size and size % rows.batch == 0:
                for layout in [Layout(dim), Layout(dim, True)][: 1 + (size > rows.batch)]:
                    values[layout] = _ends(tensor, layout, rows.batch, rows.start, rows.count)
        return Sample(tensor.shape, values)


class Lockstep(ShardedCall):
    """Runs this worker's rows against a recording, and notes each step."""

    def __init__(self, calls: Calls, plan: Plan, recording: Recording) -> None:
        super().__init__(calls, recording.rows, plan)
        self.steps: dict[Site, list[Step]] = {}
        self._surroundings = recording.surroundings
        self._seen = iter(recording.seen)
        self._layouts: dict[int, tuple[weakref.ref[Tensor], Layout]] = {}
        # Row numbers, as in `x[torch.arange(len(x)), picked]`. They start at 0 on each worker.
        self._row_numbers = WeakTensorSet()

    def layout_of(self, tensor: Tensor) -> Layout | None:
        reference, layout = self._layouts.get(id(tensor), (lambda: None, None))
        return layout if reference() is tensor else None

    def local_shard(self, tensor: Tensor, dim: int | None) -> Tensor:
        part = super().local_shard(tensor, dim)
        if dim is not None:
            self._layouts[id(part)] = weakref.ref(part), Layout(dim)
        return part

    def end(self, outputs: list[Tensor]) -> None:
        if next(self._seen, None) is not None:
            raise Refusal("the operations that it runs depend on the batch size")

    def step(
        self, site: Site, given: list[Tensor], proceed: Proceed, args: Args, kwargs: Kwargs
    ) -> tuple[Step, Any]:
        function, seen = site[1], next(self._seen, None)
        if seen is None or seen.function != function:
            raise Refusal("the operations that it runs depend on the batch")
        name = operations.name(function)
        masks = [tensor for tensor in given if tensor.dtype is torch.bool]
        if given and operations.is_shaped_by_values(function, args, kwargs, masks):
            raise Refusal(f"the size of the result of {name} depends on the data")
        if given and torch.is_grad_enabled() and operations.counts_ids(function, args, kwargs):
            raise Refusal(
                f"{name} counts ids over the whole batch", "Leave out scale_grad_by_freq."
            )
        if given and operations.takes_offsets(function, args):
            raise Refusal(
                f"the offsets of {name} count from the start of the whole batch",
                "Give it one row of ids for each sample, padded with its padding_idx.",
            )
        shapes = [sample.shape for sample in seen.samples]
        spans = bool(given) and reductions.spans_batch(function, args, kwargs, shapes)
        poisoned = None if spans or seen.rng else self._poisoned(given, (args, kwargs))
        known = [(t.shape, layout) for t in given if (layout := self.layout_of(t))]

        learning = rng_calls.LayoutInference(
            self.rows, seen.rng, {tuple(s): way for s, way in known}
        )
        with (
            self._surroundings.journal(),
            self.rng_context(learning) if seen.rng else contextlib.nullcontext(),
        ):
            if spans:
                output = self.reduce_over_workers(proceed, function, args, kwargs)
            else:
                output = proceed(function, args, kwargs)

        results = operations.results(function, args, output)
        if given and not (results or spans or function is Tensor.type):
            raise Refusal(f"{name} takes the rows out of PyTorch's sight")
        if len(results) != len(seen.samples):
            raise Refusal(f"{name} works across the samples of the batch")
        with torch.no_grad():
            found = [
                self._match(function, tensor, sample, given, known)
                for tensor, sample in zip(results, seen.samples, strict=True)
            ]
            gives_rows = bool(found) and all(found)
            if not gives_rows and (any(found) or (given and results and not spans)):
                raise Refusal(f"{name} works across the samples of the batch")
            if poisoned is not None and self._spreads_nan(function, poisoned, results):
                raise Refusal(f"{name} mixes the samples of the batch")
        if gives_rows and not given and operations.cuts(function) and args[0].requires_grad:
            raise Refusal("it has weights for each place in the batch")
        step = Step(gives_rows, spans, tuple(learning.planned))
        self.steps.setdefault(site, []).append(step)
        return step, output

    def _match(
        self, function: Any, tensor: Tensor, whole: Sample, given: list[Tensor], known: list[Any]
    ) -> Layout | None:
        """The layout in which `tensor` is the whole result's rows; None if it is all of it."""
        if whole.shape is None or not is_dense(tensor):
            return None
        rows, name = self.rows, operations.name(function)
        unset = "empty" in name or name == "`new`"  # uninitialised memory
        if tensor.shape == whole.shape:
            if not (unset or compare.close(_thinned(tensor), whole.values[None])):
                raise Refusal(f"the result of {name} depends on the whole batch, or on its size")
            return None
        possible = rows.layouts(tensor.shape, whole.shape)
        fitting = [
            layout
            for layout in possible
            if unset
            or compare.close(_ends(tensor, layout, rows.count, 0, rows.count), whole.values[layout])
        ]
        numbered = all(t in self._row_numbers for t in given) if given else function is torch.arange
        if possible and numbered and not tensor.is_floating_point():
            self._row_numbers.add(tensor)
            fitting = possible
        if not fitting:
            raise Refusal(f"{name} mixes the samples of the batch, or depends on their number")
        # Equal values, such as zeros, fit both layouts. Then the operands' layout carries over.
        before = {self._entries_before(*each) for each in known}
        best = min(fitting, key=lambda way: self._entries_before(tensor.shape, way) not in before)
        self._layouts[id(tensor)] = weakref.ref(tensor), best
        return best

    def _entries_before(self, shape: Any, layout: Layout) -> int:
        each = shape[layout.dim] // self.rows.count if layout.interleaved else 1
        return math.prod(shape[: layout.dim]) * each

    def _poisoned(self, given: list[Tensor], arguments: Any) -> Any:
        """The arguments with NaN in the first sample, which shows mixing even among zeros."""
        if self.rows.count < 2 or self.is_normalising:
            return None
        copies = {id(tensor): tensor.detach().clone() for tensor in given}
        floats = [(t, way) for t in given if t.is_floating_point() and (way := self.layout_of(t))]
        for tensor, layout in floats:
            by_sample(copies[id(tensor)], layout, self.rows.count)[0] = math.nan
        return pytree.map_tensors(lambda t: copies.get(id(t), t), arguments) if floats else None

    def _spreads_nan(self, function: Any, poisoned: Any, results: list[Tensor]) -> bool:
        try:
            with self._surroundings.journal():
                output = function(*poisoned[0], **poisoned[1])
        except Exception:  # some functions refuse NaN
            return False
        probes = operations.results(function, poisoned[0], output)
        for probe, real in zip(probes, results, strict=False):
            layout = self.layout_of(real)
            if layout is not None and probe.shape == real.shape and probe.is_floating_point():
                others = by_sample(probe, layout, self.rows.count)[1:]
                # A sum is much quicker than a mask, and it is almost always finite.
                if others.sum().isnan():
                    before = by_sample(real, layout, self.rows.count)[1:]
                    if (others.isnan() & ~before.isnan()).any():
                        return True
        return False
