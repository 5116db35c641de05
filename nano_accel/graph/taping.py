"""Traces the steps of a section, and decides which of its runs are by the tape."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from nano_accel.graph.nodes import Meta, Node
from nano_accel.graph.sections import Section
from nano_accel.graph.walk import Host, Notes, Walk
from nano_accel.ops.rows import LiveRows
from nano_accel.runtime import tape
from nano_accel.runtime.operations import Buffer, Count
from nano_accel.runtime.traceable import Untraceable
from nano_accel.runtime.tracing import Tracer
from nano_accel.system import torch_private

# A run by the tape earns one. One that could not start costs as much, and one that stopped more.
_FIRST_CREDIT, _MOST_CREDIT, _COST_OF_A_STOP = 6, 32, 4
_FIRST_PAUSE = 4
_MOST_TAPINGS = 8

_log = logging.getLogger(__name__)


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
    """Of like sections, in one setting. Which runs are by a tape changes no bit of a gradient."""

    def __init__(self) -> None:
        self._traced: Traced | None = None
        self._wait, self._pause, self._credit = 0, _FIRST_PAUSE, 0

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
        self._traced, self._wait = None, self._pause
        _log.debug("A section has no tape for %d runs, because %s.", self._pause, reason)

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


def of(section: Section, walk: Walk, setting: Any) -> tuple[list[LiveRows], Taping]:
    """With the lists of rows that the section's nodes have, each once."""
    rows: list[Any] = []
    if walk.rows:
        own = [*map(walk.rows.get, section.nodes)]
        rows = [*dict.fromkeys((None, *own))]
        setting = setting, *map(rows.index, own), *map(walk.checked.__contains__, section.nodes)
    if (found := section.tapings.get(setting)) is None:
        if len(section.tapings) >= _MOST_TAPINGS:
            section.tapings.clear()
        found = section.tapings[setting] = Taping()
    return rows[1:], found
