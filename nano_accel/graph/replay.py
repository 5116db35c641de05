"""One run of a section by its tapes, as one node of autograd's graph.

For a backward pass that the tape does not stand for, the run is unfolded: the section's steps make
their usual nodes, with the values that the run has kept and without computing any.
"""

from __future__ import annotations

import array
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.graph import taping
from nano_accel.graph.nodes import Meta, Node
from nano_accel.graph.sections import Section
from nano_accel.graph.taping import Traced
from nano_accel.graph.thread_state import ThreadState
from nano_accel.graph.walk import Gap, Walk
from nano_accel.ops import layouts
from nano_accel.ops.fusion import Gradients
from nano_accel.ops.rows import LiveRows
from nano_accel.runtime import tape
from nano_accel.runtime.traceable import Untraceable
from nano_accel.runtime.tracing import Skipper, Tracer
from nano_accel.system import autograd, torch_private


class Backward(NamedTuple):
    tape: tape.Tape
    # Of the result's gradient, which has the slot after those of the forward tape.
    form: Meta
    ranges: list[range]
    # For each gradient, the first that is the same tensor.
    firsts: list[int]

    def fits(self, grad: Tensor, rows: Sequence[LiveRows]) -> bool:
        return Meta.of(grad) == self.form and taping.are_within(rows, self.ranges)


class _Unfolded(NamedTuple):
    output: Tensor
    # In place of the inputs, one for each of the section's edges.
    ends: list[Tensor]
    skipper: Skipper

    def gradients(self, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        ends = (*(x for x, is_wanted in zip(self.ends, wanted, strict=True) if is_wanted),)
        again = torch.is_grad_enabled()
        found = iter(torch_private.gradients((self.output,), (grad,), ends, again, again))
        return [next(found) if is_wanted else None for is_wanted in wanted]


class Replay:
    """It runs the forward tape at once. `stop` is None if that has reached its end."""

    def __init__(
        self,
        section: Section,
        traced: Traced,
        walk: Walk,
        inputs: list[Tensor],
        rows: list[LiveRows],
        state: ThreadState,
    ) -> None:
        self._section, self.traced, self._rows, self._state = traced.section, traced, rows, state
        self._nodes, self._around = section.nodes, (walk.host, walk.rows, walk.checked)
        for place in section.written:
            inputs[place].data_ptr()  # which ends copy-on-write
        # Aliases keep the memory that was read, whatever becomes of the user's tensors.
        tensors: list[Any] = [*map(Tensor.detach, inputs)]
        tensors += [each for own in rows for each in (own.flags, own.index)]
        words = [*_UNUSED, *torch_private.addresses_to_read(tensors), *(x.count for x in rows)]
        self.memory: tape.Memory | None = tape.Memory(_NONE + tensors, array.array("q", words))
        self.stop = traced.forward.run(self.memory)
        # What each backward pass has wanted that has freed the tensors on its way.
        self._spent: list[Sequence[bool]] = []

    def output(self, inputs: list[Tensor]) -> Tensor:
        section, (span,) = self._section, self.traced.forward.outputs
        assert self.memory is not None and span is not None
        output = self.memory.tensor(span).detach()
        if not (section.edges and self._state.is_training):
            return output
        self._threads, self._versions = torch.get_num_threads(), _versions(inputs)
        # Weakly or by an alias, since a change in place may make one depend on this node.
        self._held = [weakref.ref(inputs[place]) for place in section.held]
        self._histories = {place: inputs[place] for place, _ in section.edges}
        for place in section.held:
            if not inputs[place].is_leaf:
                self._histories[place] = _Alias.apply(inputs[place], inputs[place].detach())
        return _Replayed.apply((self, [output]), *[inputs[place] for place, _ in section.edges])

    def gaps(self) -> dict[tuple[Node, int], Gap]:
        found, own = {}, dict(zip(self._section.nodes, self._nodes, strict=True))
        for (node, number), (buffer, place) in self.traced.gaps.items() if self.memory else ():
            storage, start = self.memory.start_of(buffer)  # type: ignore[union-attr]
            found[own[node], number] = Gap(weakref.ref(storage), place, start)
        return found

    @property
    def _aliases(self) -> list[Tensor]:
        assert self.memory is not None
        return self.memory.tensors[tape.FIRST_SLOT : tape.FIRST_SLOT + len(self._section.inputs)]

    def backward(self, node: Any, grad: Tensor) -> Gradients:
        wanted = [True] * len(self._section.edges)
        if not torch_private.goes_to_every_leaf():
            wanted = [torch_private.is_wanted(each) for each, _ in node.next_functions]
        known, frees = self.traced.backward, not torch_private.retains_graph()
        is_usual = all(wanted) and self._is_usual(grad)
        if is_usual and known is None:
            found = self._learn(grad, wanted)
        elif is_usual and known.fits(grad, self._rows):
            found = self._by_tape(known, grad, wanted)
        else:
            found = self._missed().gradients(grad, wanted)
        if frees:
            self._spent.append(wanted)
            if all(wanted):
                self.memory, self._histories, self._held = None, {}, []
        return found

    def _is_usual(self, grad: Tensor) -> bool:
        if self._spent or not (layouts.can_take(grad) and torch_private.is_undisturbed()):
            return False
        aliases = self._aliases
        return not (
            grad.is_neg()
            or _versions(aliases) != self._versions
            or self._replaced(aliases)
            or any(each.is_outdated for each in self._rows)
            or torch.get_num_threads() != self._threads
        )

    def _replaced(self, aliases: list[Tensor]) -> dict[int, Tensor]:
        """The inputs whose `.data` has been, by their places."""
        pairs = zip(self._section.held, self._held, strict=True)
        return {
            place: own
            for place, reference in pairs
            if (own := reference()) is not None and not own.is_set_to(aliases[place])
        }

    def _by_tape(self, known: Backward, grad: Tensor, wanted: list[bool]) -> Gradients:
        assert self.memory is not None
        memory = tape.Memory([*self.memory.tensors, grad], self.memory.table[:])
        addresses = array.array("q", torch_private.addresses_to_read(self._aliases))
        memory.table[tape.FIRST_SLOT : tape.FIRST_SLOT + len(addresses)] = addresses
        memory.table.append(torch_private.address_to_read(grad))
        with torch_private.without_modes():
            if (stop := known.tape.run(memory)) is None:
                found = [span and memory.tensor(span) for span in known.tape.outputs]
                return [*map(found.__getitem__, known.firsts)]
        unfolded = self._missed()
        return Skipper(known.tape.operations[:stop], memory).watch(unfolded.gradients, grad, wanted)

    def _missed(self) -> _Unfolded:
        if own := self.traced.taping():
            own.missed(is_costly=True)
        unfolded = self._unfolded({})
        for wanted in self._spent:  # so that the next raises where plain's would
            with torch.no_grad(), torch_private.unobserved():
                unfolded.gradients(torch.zeros_like(unfolded.output), wanted)
        return unfolded

    def _learn(self, grad: Tensor, wanted: list[bool]) -> Gradients:
        tracer = Tracer(tape.FIRST_SLOT)
        rows = taping.given_to(tracer, self._aliases, self._rows)
        unfolded = self._unfolded(rows)
        for buffer, storage in unfolded.skipper.kept:
            tracer.give_again(buffer, storage)
        if tracer.knows(grad):
            tracer.failure = "its result's gradient is one of its inputs"
        tracer.slots = self.traced.forward.slots
        tracer.give(grad)
        found = tracer.watch(unfolded.gradients, grad, wanted)
        try:
            firsts = [*map([*map(id, found)].index, map(id, found))]
            own = tracer.finish(found), Meta.of(grad), taping.ranges_of(rows), firsts
            self.traced.backward = Backward(*own)
        except Untraceable as error:
            if taped := self.traced.taping():
                taped.give_up(str(error))
        return found

    def _unfolded(self, in_place_of: Mapping[LiveRows, LiveRows]) -> _Unfolded:
        """By the steps of the section that was traced, which may be another layer's."""
        section, (host, rows, checked) = self._section, self._around
        pairs = [*zip(section.nodes, self._nodes, strict=True)]
        rows = {x: in_place_of.get(rows[own], rows[own]) for x, own in pairs if own in rows}
        walk = Walk(host, rows, {x for x, own in pairs if own in checked})
        again = torch.is_grad_enabled()
        skipper = Skipper(self.traced.forward.operations, self.memory)
        with torch_private.undisturbed(), self._state.restored():
            aliases = self._aliases if self.memory else [*map(_zeros, self.traced.forms)]
            forms = zip(aliases, self.traced.forms, strict=True)
            inputs = [x.data.requires_grad_(form.requires_grad) for x, form in forms]
            # With `create_graph`, the gradients must lead on to the real inputs.
            ends = {
                (place, user): _Alias.apply(self._histories[place], aliases[place])
                if again and self.memory
                else aliases[place].data.requires_grad_()
                for place, user in section.edges
            }
            with host.choices.repeating(self.traced.notes, False) as walk.fastest:
                output = skipper.watch(_walked, walk, section, inputs, ends)
            if self.memory:
                self._change(aliases, [*enumerate(inputs), *((n, x) for (n, _), x in ends.items())])
        return _Unfolded(output, [*ends.values()], skipper)

    def _change(self, aliases: list[Tensor], stand_ins: list[tuple[int, Tensor]]) -> None:
        """Does to them what has been done to the inputs since forward."""
        replaced, versions = self._replaced(aliases), _versions(aliases)
        for place, each in stand_ins:
            if place in replaced:
                each.data = replaced[place].detach()
            if versions[place] != self._versions[place]:
                torch_private.increment_versions([each])


_UNUSED, _NONE = [0] * tape.FIRST_SLOT, [None] * tape.FIRST_SLOT


def _walked(walk: Walk, section: Section, inputs: list[Tensor], ends: dict[Any, Tensor]) -> Any:
    """The section's result, with a tensor of its own for each of its edges."""
    values: Any = walk.values
    values |= {node: ends.get((n, None), inputs[n]) for n, node in enumerate(section.inputs)}
    own = {(section.inputs[place], user): end for (place, user), end in ends.items()}
    for step in section.steps:
        operands = [own.get((each, step.node), values[each]) for each in step.node.inputs]
        values[step.node] = walk.compute(step, operands)
    return values[section.root]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [*map(torch_private.version, tensors)]


def _zeros(form: Meta) -> Tensor:
    tensor = torch_private.empty_strided(*form[:3])
    tensor.untyped_storage().fill_(0)
    return tensor


class _Replayed(autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Replay, list[Tensor]], *inputs: Tensor) -> Tensor:
        ctx.replay = given[0]
        return given[1].pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.replay.backward(ctx, grad)


class _Alias(autograd.Function):
    """The memory of `values`, with the history of `tensor` and a version counter of its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
