"""Records each model call of one thread, and computes its recordings by cached plans."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nano_accel.graph import cache, deferred, recorder
from nano_accel.graph.deferred import Source
from nano_accel.graph.demand import Demand
from nano_accel.graph.nodes import Input
from nano_accel.graph.recorder import Recorder
from nano_accel.graph.recording import Recording
from nano_accel.graph.remainder import Remainder
from nano_accel.graph.rules import RULES, SAME, Signature
from nano_accel.graph.run import Plan, Run
from nano_accel.hooks.calls import WeakTensorSet, can_replace
from nano_accel.ops.candidates import Candidates
from nano_accel.system import copy_on_write

# Each holds the weights as they were, so only this many calls' outputs stay uncomputed.
_MOST_UNRESOLVED = 2
# Copying a byte of the weights takes about as long as this many multiply-accumulates.
_MACS_FOR_A_BYTE = 20
# From this many outputs on, a model's last layer waits for a loss that is computed outside it.
_FEWEST_CLASSES = 1000


class Call(Protocol):
    """What the engine needs from the accelerated call."""

    def fastest(self, operator: str, candidates: Candidates | None) -> Tensor | None: ...

    def note(self, operator: str) -> None: ...

    def failed(self, operator: str, error: Exception) -> None: ...


@dataclasses.dataclass
class Habits:
    """What has been learned about how the loop uses one model."""

    # A backward pass through it is differentiated again, which PyTorch's operators do faster.
    needs_plain: bool = False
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
        self.host, self.cache, self.timed = host, cache.for_passes(frozenset(passes)), timed
        self._models: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
        self._unresolved: list[weakref.ref[Source]] = []
        self._shared = WeakTensorSet()

    def model(self, module: nn.Module) -> Model:
        if module not in self._models:
            self._models[module] = Model(self)
        return self._models[module]

    def leave(self, source: Source, inputs: Collection[Tensor]) -> None:
        """Takes note of deferred tensors that outlive their model's call."""
        for each in inputs:
            if isinstance(each, nn.Parameter):
                self._shared.add(each)
        self._unresolved = [each for each in self._unresolved if _is_unresolved(each())]
        self._unresolved.append(weakref.ref(source))
        while len(self._unresolved) > _MOST_UNRESOLVED:
            if oldest := self._unresolved.pop(0)():
                oldest.resolve()

    def settle(self) -> None:
        while self._unresolved:
            if source := self._unresolved.pop()():
                source.resolve()

    def close(self) -> None:
        self.settle()
        for parameter in self._shared:
            parameter.data_ptr()  # which ends copy-on-write


def _is_unresolved(source: Any) -> bool:
    return source is not None and source.is_unresolved


class Model:
    """The engine's side of one model. It does not keep the model alive."""

    def __init__(self, engine: Engine) -> None:
        self.habits, self._engine = Habits(), engine
        self.fastest: Callable[[str, Candidates | None], Tensor | None] = engine.host.fastest
        self.note: Callable[[str], None] = engine.host.note

    def start(self) -> Recorder:
        self.habits.calls += 1
        return Recorder(self, self._engine.cache.signatures)

    def end(self, recording: Recording | None, has_returned: bool) -> None:
        if recording is None or not recording.is_open:
            return
        if has_returned and _awaits_loss(recording):
            with recording.state.restored():
                recording.outlive_call()
            self._engine.leave(recording, recording.inputs.values())
        else:
            recording.resolve(has_returned)

    def on_fallback(self, operator: str, error: Exception | None) -> None:
        if error is None:
            self.habits.needs_plain = True
        else:
            self._engine.host.failed(operator, error)

    def extend(self, recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
        """On the way from the logits to their loss."""
        tensors: list[Any] = []
        if function not in RULES or not can_replace() or torch.is_autocast_enabled("cpu"):
            return None
        found = self._engine.cache.signatures.of(function, args, kwargs, tensors)
        if found is SAME:
            return args[0]
        kinds = "reshape", "strided", "copy", "cross_entropy"
        if not isinstance(found, Signature) or found.call.kind not in kinds:
            return None
        deferred.resolve(tensors[1:])
        output = recorder.record(recording, found, tensors)
        if output is not None and found.call.kind == "cross_entropy":
            recording.resolve(True)
        return output

    def compute(self, recording: Recording, is_last: bool) -> None:
        self._engine.timed("forward", self._compute, recording, is_last)

    def _compute(self, recording: Recording, is_last: bool) -> None:
        engine, visible = self._engine, recording.visible()
        if recording.progress is None:
            plan = engine.cache.plan(recording.entries, visible)
            inputs, stale = recording.inputs_as_recorded()
            run = Run(plan, inputs, self, self._rows(plan, inputs, is_last))
            recording.progress = run, inputs, stale
        run, inputs, stale = recording.progress
        run.finish()
        torch.autograd.graph.increment_version(stale)  # so that backward raises, as in plain
        remainder = None
        if run.leaves_gaps:
            used = [inputs[node.number] for node in run.plan.inputs]
            copies = {
                node.number: copy_on_write.copy_of(x.detach()) if node.is_held else x
                for node, x in zip(run.plan.inputs, used, strict=True)
            }
            remainder = Remainder(run, copies, self, self.habits.was_read_late)
        for node in run.plan.visible:
            placeholder = visible.get(node.number)
            if placeholder is None or placeholder._source is not recording:
                continue
            if remainder is not None and node.base in run.rows:
                remainder.adopt(placeholder, run.values.pop(node))
            else:
                deferred.fill(placeholder, run.values.pop(node))
        if remainder is not None:
            engine.leave(remainder, used)

    def _rows(self, plan: Plan, inputs: dict[int, Tensor], is_last: bool) -> Any:
        if not plan.can_skip:
            return {}
        spares = is_last and self.habits.calls >= self.habits.resumes
        demand = Demand(plan.graph, inputs, spares)
        if any(node.base in demand.rows for node in plan.visible):
            # A weight is copied when the optimizer writes to it, if the outputs are still held.
            copied = (
                x for x in inputs.values() if x.requires_grad or not copy_on_write.can_share(x)
            )
            if demand.saved_macs() < _MACS_FOR_A_BYTE * sum(each.nbytes for each in copied):
                demand = Demand(plan.graph, inputs, False)
        if demand.rows:
            self._engine.host.note("skipped_rows")
        return demand.rows


def _awaits_loss(recording: Recording) -> bool:
    """Whether its last call gives a large head's logits, in training."""
    last = (
        recording.entries[recording.base_of(len(recording.entries) - 1)]
        if recording.entries
        else None
    )
    if last is None or type(last) is Input or recording.has_writes:
        return False
    call = last[0]
    return (
        call.kind == "linear"
        and call.output.requires_grad
        and call.output.shape[-1] >= _FEWEST_CLASSES
    )
