"""Records each model call of one thread, and computes its recordings by cached plans."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nano_accel.graph import cache, deferred, remainder
from nano_accel.graph.demand import Demand
from nano_accel.graph.finiteness import CheckedRun
from nano_accel.graph.lazy_outputs import LazyOutputs
from nano_accel.graph.recorder import Recorder, Signatures
from nano_accel.graph.recording import Recording
from nano_accel.graph.run import Plan, Run
from nano_accel.graph.walk import Choices
from nano_accel.ops.candidates import Fastest
from nano_accel.system import copy_on_write

# Copying a byte of the weights takes about as long as this many multiply-accumulates.
_MACS_FOR_A_BYTE = 20
# For each model and each outline of a graph, whether the rows that could be skipped were finite.
# It outlives the accelerated call, which may be a single step.
_are_finite: weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]] = weakref.WeakKeyDictionary()


class Call(Protocol):
    """What the engine needs from the accelerated call."""

    @property
    def fastest(self) -> Fastest: ...

    @property
    def choices(self) -> Choices: ...

    def note(self, operator: str) -> None: ...

    def was_cut(self) -> None: ...

    def failed(self, operator: str, error: Exception) -> None: ...


class Replay(nn.Module):
    """Runs operations that were recorded elsewhere. `origin` stands for the model that made them.

    Every call that has a rule is recorded, so workers take one path however many rows each has.
    """

    def __init__(self, origin: nn.Module) -> None:
        super().__init__()
        self.origin = origin


@dataclasses.dataclass
class Statistics:
    """What has been learned about how the loop uses one model."""

    # A backward pass through it is differentiated again, which PyTorch's operators do faster.
    has_second_derivative: bool = False
    calls: int = 0
    # The call from which skipped rows may stay in its outputs, and how long the last pause was.
    resumes: int = 0
    pause: int = 1

    def was_read_late(self) -> None:
        is_habit = self.calls - self.resumes < 8
        self.pause = 4 * self.pause if is_habit else 1
        self.resumes = self.calls + self.pause


class Engine:
    def __init__(self, host: Call, passes: Collection[str], timed: Callable[..., Any]) -> None:
        self.host, self.passes, self.timed = host, frozenset(passes), timed
        self.cache = cache.for_passes(self.passes)
        self.lazy_outputs = LazyOutputs()
        self._models: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()

    def signatures(self, more_passes: Collection[str]) -> Signatures:
        return cache.for_passes(self.passes.union(more_passes)).signatures

    def model(self, module: nn.Module) -> Model:
        if module not in self._models:
            origin = module.origin if isinstance(module, Replay) else module
            are_finite = _are_finite.setdefault(origin, {})
            self._models[module] = Model(self, are_finite, origin is not module)
        return self._models[module]


class Model:
    """The engine's side of one model. It does not keep the model alive."""

    def __init__(self, engine: Engine, are_finite: dict[Any, bool], is_replay: bool) -> None:
        self.statistics, self._engine = Statistics(), engine
        self._are_finite, self._is_replay = are_finite, is_replay
        self.fastest: Fastest = engine.host.fastest
        self.note: Callable[[str], None] = engine.host.note
        self.was_cut, self.choices = engine.host.was_cut, engine.host.choices
        self.plan, self.timed = engine.cache.plan, functools.partial(engine.timed, "forward")

    def start(self, signatures: Signatures) -> Recorder:
        self.statistics.calls += 1
        return Recorder(self, signatures, self._is_replay)

    def on_fallback(self, operator: str, error: Exception | None) -> None:
        if error is None:
            self.statistics.has_second_derivative = True
        else:
            self._engine.host.failed(operator, error)

    def compute(self, recording: Recording, is_last: bool) -> None:
        self.was_cut()
        self.timed(self._compute, recording, is_last)

    def _compute(self, recording: Recording, is_last: bool) -> None:
        torch.set_autocast_enabled("cpu", False)  # until the recording restores the thread's state
        visible = recording.visible()
        if recording.progress is None:
            plan = self.plan(recording.entries, visible)
            inputs = recording.inputs_as_recorded()
            demand, lent = self._demand(plan, inputs, is_last)
            if demand is None or plan.outline in self._are_finite:
                run = Run(plan, inputs, self, demand)
            else:
                run = CheckedRun(plan, inputs, self, demand)
            recording.progress = run, inputs, lent, bool(demand)
        run, inputs, lent, meant_to_skip = recording.progress
        run.finish()
        if run.rows:
            self.note("skipped_rows")
        if isinstance(run, CheckedRun) and (run.rows or not run.is_finite):
            self._are_finite[run.plan.outline] = run.is_finite
        elif meant_to_skip and not run.rows:
            self._are_finite.pop(run.plan.outline, None)
        rest = None
        if run.leaves_gaps:
            rest = remainder.Remainder(run, inputs, lent, self, self.statistics.was_read_late)
        for node in run.plan.visible:
            if (placeholder := visible.get(node.number)) is None:
                continue
            if rest is not None and node.base in run.rows:
                rest.adopt(placeholder, run.outputs.pop(node))
            else:
                deferred.fill(placeholder, run.outputs.pop(node))
        if rest is not None:
            self._engine.lazy_outputs.add(rest)

    def _demand(
        self, plan: Plan, inputs: dict[int, Tensor], is_last: bool
    ) -> tuple[Demand | None, set[int]]:
        """The rows to compute, or None for all, and the weights that lazy outputs may borrow."""
        lent: set[int] = set()
        if not plan.can_skip or self._are_finite.get(plan.outline) is False:
            return None, lent
        spares = is_last and self.statistics.calls >= self.statistics.resumes
        demand = Demand(plan.graph, inputs, spares)
        if any(node.base in demand.rows for node in plan.visible):
            lent = remainder.lendable(inputs)
            # A weight is copied when the optimizer writes to it, if the outputs are still held.
            copied = (
                x
                for number, x in inputs.items()
                if (x.requires_grad if number in lent else not copy_on_write.is_free(x))
            )
            if demand.saved_macs() < _MACS_FOR_A_BYTE * sum(each.nbytes for each in copied):
                demand.find(spares_visible=False)
        return demand if demand.rows else None, lent
