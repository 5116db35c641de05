"""Traces the steps of a section, and decides which of its runs are by the tape."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nano_accel.graph.nodes import Input, Meta, Node
from nano_accel.graph.walk import Host, Notes, Step, Walk
from nano_accel.ops.rows import LiveRows
from nano_accel.runtime import tape
from nano_accel.runtime.operations import Buffer, Count
from nano_accel.runtime.traceable import Untraceable
from nano_accel.runtime.tracing import Tracer
from nano_accel.system import torch_private
from nano_accel.system.topological import postorder

# A run by the tape earns one. One that could not start costs as much, and one that stopped more.
_FIRST_CREDIT, _MOST_CREDIT, _COST_OF_A_STOP = 6, 32, 4
_FIRST_PAUSE = 4
_MOST_TAPINGS = 8
_COPIES = "cast", "copy"


class Section:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.nodes, self.root = steps, [each.node for each in steps], steps[-1].node
        inside = {*self.nodes}
        given = (each for node in self.nodes for each in node.inputs if each not in inside)
        places = {node: place for place, node in enumerate(dict.fromkeys(given))}
        self.inputs = [*places]
        self.ends = [each for step in steps for each in step.ends if each in places]
        # These two have places among the inputs.
        self.held = [place for node, place in places.items() if node.base.is_held]
        self.written = [places[x.inputs[n]] for x in self.nodes for n in x.call.writes]  # type: ignore[union-attr]
        learning = {self.root} if self.root.meta.requires_grad else set()
        for node in reversed(self.nodes):
            learning.update(x for x in node.inputs if x.meta.requires_grad and node in learning)
        # Each gradient that it gives, in the order in which the steps would: its input's place,
        # and the step that it is from. That is None for all, where no other gradient is added.
        self.edges = [
            *dict.fromkeys(
                (places[x], node if x.base.is_held or not inside.issuperset(x.users) else None)
                for node in reversed(self.nodes)
                for x in node.inputs
                if x in places and x.meta.requires_grad and node in learning
            )
        ]
        # Sections that are alike share these, and this is their number.
        self.tapings: dict[Any, Taping] = {}
        self.alike = 1

    def likeness(self, entries: Sequence[Any]) -> Hashable:
        """Equal for those that stand for the same recorded calls, and were rewritten alike.

        `entries` is the recording.
        """
        places = {_number(node): -1 - place for place, node in enumerate(self.inputs)}

        def operands(number: int) -> list[int]:
            own = () if type(entries[number]) is Input else entries[number][1:]
            return [each for each in own if each not in places]

        numbers = postorder([_number(self.root)], operands) if -1 not in places else [-1]
        if any(number < 0 or type(entries[number]) is Input for number in numbers):
            return self
        places |= {number: place for place, number in enumerate(numbers)}
        recorded = ((entries[n][0], *map(places.__getitem__, entries[n][1:])) for n in numbers)
        own = {node: place for place, node in enumerate((None, *self.inputs, *self.nodes))}
        rewritten = (
            (x.kind, x.meta, x.call.name, x.call.is_lowered, *x.options, *map(own.get, x.inputs))  # type: ignore[union-attr]
            for x in self.nodes
        )
        edges = ((place, own[user]) for place, user in self.edges)
        return (*recorded,), (*rewritten,), (*edges,), (*self.held,)

    def sums_early(self, output: Tensor, inputs: list[Tensor]) -> bool:
        """Whether a step has given two gradients for an input that has others from elsewhere.

        As one node, the section would add those two first, and so round in another way.
        """
        ends = {place: get_gradient_edge(inputs[place])[:2] for place, _ in self.edges}
        outside, found = {node for node, _ in ends.values()}, collections.Counter[Any]()

        def inner_nodes(node: Any) -> list[Any]:
            found.update(node.next_functions)
            return [each for each in torch_private.next_nodes(node) if each not in outside]

        postorder([output.grad_fn] if ends else [], inner_nodes)
        uses = collections.Counter(ends[place] for place, user in self.edges if user is not None)
        return any(found[end] > count for end, count in uses.items())

    def taping(self, walk: Walk, setting: Any) -> tuple[list[LiveRows], Taping]:
        """With the lists of rows that its nodes have, each once."""
        rows: list[Any] = []
        if walk.rows:
            own = [*map(walk.rows.get, self.nodes)]
            rows = [*dict.fromkeys((None, *own))]
            setting = setting, *map(rows.index, own), *map(walk.checked.__contains__, self.nodes)
        if (found := self.tapings.get(setting)) is None:
            if len(self.tapings) >= _MOST_TAPINGS:
                self.tapings.clear()
            found = self.tapings[setting] = Taping()
        return rows[1:], found


def _number(node: Node) -> int:
    """In the recording. A copy that a rewrite has added has its source's, and another node -1."""
    return _number(node.inputs[0]) if node.number < 0 and node.kind in _COPIES else node.number


def share(sections: Iterable[Section], entries: Sequence[Any]) -> None:
    """Has those that are alike, as a model's layers are, run by the same tapes."""
    groups: dict[Hashable, list[Section]] = {}
    for each in sections:
        groups.setdefault(each.likeness(entries), []).append(each)
    for group in groups.values():
        for each in group:
            each.tapings, each.alike = group[0].tapings, len(group)


class TracedRows(LiveRows):
    """Its count is one that a tape looks up in each run."""

    def __init__(self, rows: LiveRows, count: Count) -> None:
        self.flags, self.index, self.count = rows.flags, rows.index, count  # type: ignore[assignment]
        self._real = rows

    @property
    def is_outdated(self) -> bool:  # type: ignore[override]
        return self._real.is_outdated


def given_to(
    tracer: Tracer, inputs: Sequence[Tensor], rows: Sequence[LiveRows]
) -> dict[LiveRows, TracedRows]:
    """A run's memory has the inputs, then each list's flags and index, and then their counts."""
    for each in (*inputs, *(x for own in rows for x in (own.flags, own.index))):
        tracer.give(each)
    return {own: TracedRows(own, tracer.give_count(own.count)) for own in rows}


def ranges_of(rows: Mapping[LiveRows, TracedRows]) -> list[range]:
    counts: list[Any] = [each.count for each in rows.values()]
    return [range(each.low, each.high + 1) for each in counts]


def are_within(rows: Sequence[LiveRows], ranges: Sequence[range]) -> bool:
    return all(own.count in allowed for own, allowed in zip(rows, ranges, strict=True))


def sharing(inputs: Sequence[Tensor]) -> list[tuple[int, int]] | None:
    """If any have one storage: for each the first that has it, and how far after that it lies."""
    storages = [*map(torch_private.storage_address, inputs)]
    if len({*storages}) == len(storages):
        return None
    addresses = [*map(torch_private.address_to_read, inputs)]
    firsts = map(storages.index, storages)
    return [(first, own - addresses[first]) for first, own in zip(firsts, addresses, strict=True)]


@dataclasses.dataclass
class Traced:
    """A forward tape, with what must hold for it to stand for the steps."""

    # The one that it was traced from.
    section: Section
    forward: tape.Tape
    notes: Notes
    forms: list[Meta]
    are_alike: Callable[..., bool]
    sharing: Any
    ranges: list[range]
    # As `Run.gaps`, each with its buffer and its place in that.
    gaps: dict[tuple[Node, int], tuple[Buffer, Any]]
    taping: weakref.ref[Taping]
    # A `replay.Backward`, from the first backward pass after a run by this tape.
    backward: Any = None


class Taping:
    """Of like sections, in one setting. Which runs are by a tape changes no bit of any result."""

    def __init__(self) -> None:
        self._traced: Traced | None = None
        self._wait, self._pause, self._credit = 0, _FIRST_PAUSE, 0
        self.failure: str | None = None

    def is_due(self) -> bool:
        """Whether this run is to be traced."""
        self._wait -= 1
        return self._traced is None and self._wait < 0

    def missed(self, is_costly: bool = False) -> None:
        self._credit -= 1 + _COST_OF_A_STOP * is_costly
        if self._credit < 0:
            self.give_up("its runs differ")

    def give_up(self, reason: str) -> None:
        """For a time, which grows fourfold whenever a tape has not lasted as long."""
        self._pause = _FIRST_PAUSE if -self._wait > 8 * self._pause else 4 * self._pause
        self._traced, self._wait, self.failure = None, self._pause, reason

    def traced_for(self, inputs: list[Tensor], rows: list[LiveRows], host: Host) -> Traced | None:
        if (traced := self._traced) is None:
            return None
        if (
            traced.are_alike(*inputs)
            and sharing(inputs) == traced.sharing
            and are_within(rows, traced.ranges)
            and host.choices.agrees_with(traced.notes)
        ):
            self._credit += self._credit < _MOST_CREDIT
            return traced
        self.missed()
        return None

    def trace(self, section: Section, run: Any, inputs: list[Tensor], rows: list[LiveRows]) -> None:
        """The run takes the section's steps as ever."""
        tracer, notes = Tracer(tape.FIRST_SLOT), Notes()
        traced_rows, real = given_to(tracer, inputs, rows), (run.rows, run.fastest)
        run.rows = own = {node: traced_rows.get(each, each) for node, each in run.rows.items()}
        try:
            with run.host.choices.repeating(notes, True) as run.fastest:
                has_ended = tracer.watch(run.take_steps, section)
        finally:
            run.rows, run.fastest = real[0] if run.rows is own else run.rows, real[1]
        try:
            output = run.values.get(section.root) if has_ended else None
            if output is None or tracer.span(output).buffer.born < 0:
                raise Untraceable("it has no result of its own")
            if section.sums_early(output, inputs):
                raise Untraceable("its gradients would be summed in another order")
            inside = {*section.nodes}
            gaps = {
                key: (buffer, gap.place)
                for key, gap in run.gaps.items()
                if key[0] in inside and (buffer := tracer.buffer_of(gap.storage()))
            }
            self._traced = Traced(
                section,
                tracer.finish([output]),
                notes,
                [*map(Meta.of, inputs)],
                torch_private.guard_for(inputs),
                sharing(inputs),
                ranges_of(traced_rows),
                gaps,
                weakref.ref(self),
            )
            self._credit, self._wait = _FIRST_CREDIT, 0
        except Untraceable as error:
            self.give_up(str(error))
