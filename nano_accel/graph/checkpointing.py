"""Records the functions that `torch.utils.checkpoint` runs twice. See docs/graph.md.

Without `use_reentrant`, the second run must save the very tensors that the first did. Ours depend
on where a recording was cut, which the user's code may change from run to run. So a function is
either one plan, which is run again, or is left to PyTorch's operators from its first cut on.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nano_accel.graph import deferred, promises
from nano_accel.graph.deferred import pending
from nano_accel.graph.engine import Model
from nano_accel.graph.nodes import Meta
from nano_accel.graph.recorder import Recorder, Signatures, first_of
from nano_accel.graph.recording import Recording
from nano_accel.graph.rerun import Draw, Rerun, drawing_from
from nano_accel.graph.rules import Signature
from nano_accel.hooks.calls import Args, Kwargs, Proceed, is_unwatched
from nano_accel.system import pytree, torch_private

# Names a call in both runs of a function, though one may make further calls, as for a log: the
# torch function, its tensors' kinds, and how many such calls there have been.
Step = tuple[Any, ...]


class ReentrantRecorder(Recorder):
    """For the first run with `use_reentrant`, which saves nothing."""

    _has_settled = False

    def settle(self) -> None:
        """A custom function may follow, which can't be told from the one that this runs in."""
        self._has_settled = True
        super().settle()

    def _may_defer(self) -> bool:
        return (
            not (self._has_settled or torch_private.saved_tensors_are_hooked()) and is_unwatched()
        )


class _Logged(NamedTuple):
    """A deferred function as the user called it."""

    signature: Signature
    # A deferred one is there by its number, so that it is not kept alive.
    tensors: list[Tensor | int]
    results: range
    # The generator's state before it, if it may draw.
    random: Tensor | None


@dataclasses.dataclass
class Script:
    """The calls of a first run that its second has to look out for."""

    # Where each of the plan's inputs is first read: its place among the tensors, and its number.
    inputs: dict[Step, list[tuple[int, int, Meta]]] = dataclasses.field(default_factory=dict)
    masks: dict[Step, int] = dataclasses.field(default_factory=dict)
    # PyTorch stops a second run after this one.
    last_saving: Step | None = None


@dataclasses.dataclass
class _Hook:
    """Before one of PyTorch's operators saves a tensor, the deferred ones must save theirs."""

    region: weakref.ref[Region]
    pack: Callable[[Tensor], Any]

    def __call__(self, tensor: Tensor) -> Any:
        if region := self.region():
            region.settle()
        return self.pack(tensor)


class Region(Recorder):
    """One run of a checkpointed function, which is to be called inside `with hooks`."""

    def __init__(self, model: Model, signatures: Signatures, hooks: saved_tensors_hooks) -> None:
        super().__init__(weakref.proxy(self), signatures)
        self._model, self._hooks = model, (hooks.pack_hook, hooks.unpack_hook)
        hooks.pack_hook = self._own_hook = _Hook(weakref.ref(self), hooks.pack_hook)
        self._log: list[_Logged] = []
        self._has_given_up = False
        self._counts: collections.Counter[Step] = collections.Counter()
        self._step: Step = ()

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function not in self._signatures.rules:
            return super().function(proceed, function, args, kwargs)
        with torch_private.unobserved():
            tensors = pytree.operands(args, kwargs)
            kind = function, *[(each.numel(), each.requires_grad) for each in tensors]
        self._counts[kind] += 1
        self._step = step = kind, self._counts[kind]
        self._before(step, tensors)
        output = super().function(proceed, function, args, kwargs)
        self._after(step)
        return output

    def settle(self) -> None:
        self._has_given_up = True
        super().settle()

    def compute(self, recording: Recording, is_last: bool) -> None:
        self._has_given_up = True
        self._model.was_cut()
        self._as_plain(recording)

    def _before(self, step: Step, tensors: list[Tensor]) -> None:
        pass

    def _after(self, step: Step) -> None:
        pass

    def _recorded(self, recording: Recording, call: _Logged, mask: int | None) -> None:
        raise NotImplementedError

    def _may_defer(self) -> bool:
        is_own = torch_private.packing_hook() is self._own_hook and torch.is_grad_enabled()
        return is_own and not self._has_given_up and is_unwatched()

    def _starts(self, signature: Signature) -> bool:
        return signature.starts or signature.call.output.requires_grad

    def _record(self, recording: Recording, found: Any, tensors: list[Tensor]) -> Any:
        first = first_of(found)
        if first.call.writes or first.is_retried or (first.in_place and not pending(tensors[0])):
            self.settle()
            return None
        given = [o.number if (o := pending(x)) and o.source is recording else x for x in tensors]
        random, start = torch.get_rng_state() if first.prepare else None, len(recording.entries)
        if (output := super()._record(recording, found, tensors)) is None:
            return None
        end = len(recording.entries)
        results = range(end - (len(output) if type(output) is tuple else 1), end)
        self._log.append(_Logged(first, given, results, random))
        mask = results[0] - 1
        draws = first.prepare and mask >= start and not recording.entries[mask].is_held
        self._recorded(recording, self._log[-1], mask if draws else None)
        recording.is_full |= recording.has_exposed_inputs
        return output

    def _as_plain(self, recording: Recording) -> None:
        """Calls the functions themselves, so that the same is saved as in a plain second run."""
        values: dict[int, Tensor] = {}
        outputs: dict[int, Tensor] = {}
        visible = recording.visible()
        for signature, given, results, random in self._log:
            assert signature.original is not None
            tensors = [values[each] if isinstance(each, int) else each for each in given]
            with saved_tensors_hooks(*self._hooks), drawing_from(random):
                found = pytree.tensors(signature.original(*tensors))
            for number, each in zip(results, found, strict=True):
                is_operand = not signature.in_place and any(each is x for x in tensors)
                values[number] = each.view_as(each) if is_operand else each
                if number in visible and torch_private.is_profiled():
                    is_view = torch_private.base_of(values[number]) is not None
                    outputs[number], values[number] = promises.unprofiled(values[number], is_view)
        for number, placeholder in visible.items():
            deferred.fill(placeholder, outputs.get(number, values[number]))
        self._log = []


class FirstRun(Region):
    """If it has been recorded whole, `finish` leaves a `rerun`."""

    def __init__(self, model: Model, signatures: Signatures, hooks: saved_tensors_hooks) -> None:
        super().__init__(model, signatures, hooks)
        self.script = Script()
        self._draws: dict[int, Draw] = {}
        self._read: set[int] = set()
        self.rerun: Rerun | None = None

    def finish(self) -> None:
        if self.recording is not None and self.recording.is_open:
            self.recording.resolve(is_last=True)

    def compute(self, recording: Recording, is_last: bool) -> None:
        if is_last:
            self._model.timed(self._by_plan, recording)
        else:
            super().compute(recording, is_last)

    def _recorded(self, recording: Recording, call: _Logged, mask: int | None) -> None:
        signature, numbers = call.signature, recording.entries[call.results[0]][1:]
        if signature.call.output.requires_grad and (signature.call.saves or signature.prepare):
            self.script.last_saving = self._step
        for place, number in zip(signature.places, numbers, strict=False):
            if number in recording.inputs and number not in self._read:
                self._read.add(number)
                read = place, number, recording.entries[number].meta
                self.script.inputs.setdefault(self._step, []).append(read)
        if mask is not None and signature.prepare:
            self.script.masks[self._step] = mask
            self._draws[mask] = Draw(call.random, functools.partial(signature.prepare, None))

    def _by_plan(self, recording: Recording) -> None:
        visible, self._log = recording.visible(), []
        plan = self._model.plan(recording.entries, visible)
        rerun = Rerun(self._model, plan, recording, self._draws)
        run, saved = rerun.run(recording.inputs)
        for each in saved:
            each.value, each.unpack = self._hooks[0](each.value), self._hooks[1]
        for node in plan.visible:
            deferred.fill(visible[node.number], run.outputs.pop(node))
        self.rerun = rerun


class SecondRun(Region):
    """Gathers the plan's inputs anew, recorded or not, since plain sees what has changed."""

    def __init__(
        self, model: Model, signatures: Signatures, hooks: saved_tensors_hooks, script: Script
    ) -> None:
        super().__init__(model, signatures, hooks)
        self._script = script
        self.inputs: dict[int, Tensor] = {}
        # The generator's state before each mask.
        self.states: dict[int, Tensor] = {}

    def abandon(self) -> None:
        """The recording is dropped, unless Python holds one of its values."""
        if self.recording is not None and self.recording.is_open:
            self.recording.is_open = bool(self.recording.visible())

    def _before(self, step: Step, tensors: list[Tensor]) -> None:
        for place, number, meta in self._script.inputs.get(step, ()):
            if not pending(tensors[place]) and Meta.of(tensors[place]) == meta:
                self.inputs[number] = tensors[place]
        if step in self._script.masks:
            self.states[self._script.masks[step]] = torch.get_rng_state()

    def _after(self, step: Step) -> None:
        if step == self._script.last_saving:
            raise torch_private.StopRecomputation

    def _recorded(self, recording: Recording, call: _Logged, mask: int | None) -> None:
        if mask is not None and self._step in self._script.masks:
            self.inputs[self._script.masks[self._step]] = recording.inputs[mask]
