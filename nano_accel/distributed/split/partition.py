"""Cuts a recording into stages, and the operations between them that run whole."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nano_accel.distributed.split.operation import Sharding
from nano_accel.distributed.split.rows import Layout
from nano_accel.distributed.split.stage import Port, Stage, Step, base_of
from nano_accel.graph.nodes import OUTPUT, Input, Meta

# The signals about a stage's gradients must fit into a pipe.
_MOST_INPUTS = 2000
# On fewer, an operation that follows a stage is not worth another.
_FEWEST_VALUES = 1 << 15


class Plan(NamedTuple):
    parts: list[Stage | Step]
    # For each part, the values that no later one needs.
    ends: list[list[int]]
    # The same operations in their own order, for a call that is too small to share.
    steps: list[Step]

    @property
    def stages(self) -> list[Stage]:
        return [part for part in self.parts if isinstance(part, Stage)]


@functools.lru_cache(maxsize=128)
def plan(
    entries: tuple[Any, ...],
    visible: tuple[int, ...],
    size: int,
    batch: int,
    synchronises: bool,
    model: str,
) -> Plan:
    """For `size` workers. `batch` is a guess, which only decides between equally good axes."""
    steps = _needed(entries, visible)
    cutter = _Cutter(steps, visible, size, batch)
    for step in steps:
        cutter.add(step)
    cutter.close()
    metas = [each.meta if type(each) is Input else each[0].output for each in entries]
    needed, parts, ends = {*visible}, list[Stage | Step](), []
    saved = _saved(entries, cutter.held)
    for cut in reversed(cutter.parts):
        settings = metas, needed, cutter.held, saved, size, synchronises, model
        part = _stage(cut, *settings) if isinstance(cut, list) else cut
        reads = [port.value for port in part.inputs] if isinstance(part, Stage) else part.operands
        parts.append(part)
        ends.append([*{*reads} - needed])
        needed.update(reads)
    return Plan(parts[::-1], ends[::-1], steps)


def _needed(entries: Sequence[Any], visible: Sequence[int]) -> list[Step]:
    """An operation with several outputs has an entry for each."""
    needed, steps = {*visible}, []
    for number, entry in reversed([*enumerate(entries)]):
        if type(entry) is not Input and entry[0].options["place"] == 0:
            operation = entry[0].plain
            outputs = tuple(range(number, number + len(operation.outputs)))
            if operation.writes or not needed.isdisjoint(outputs):
                steps.append(Step(operation, entry[1:], outputs))
                needed.update(entry[1:])
    return steps[::-1]


def _saved(entries: Sequence[Any], values: set[int]) -> set[int]:
    """Those of the values whose memory plain saves for backward."""
    calls = [
        (n, entry[0], entry[1:]) for n, entry in enumerate(entries) if type(entry) is not Input
    ]
    views = {number: operands[0] for number, call, operands in calls if call.is_view}
    saved = {
        base_of(number if place == OUTPUT else operands[place], views)
        for number, call, operands in calls
        for place in call.saves
    }
    return {value for value in values if base_of(value, views) in saved}


class _Cutter:
    """A value that Python holds ends a stage before it is used again, since a hook or
    `autograd.grad` may ask for its gradient. Views that Python could tell apart are made whole."""

    def __init__(self, steps: list[Step], visible: Sequence[int], size: int, batch: int) -> None:
        self.parts: list[list[Step] | Step] = []
        self._size, self._batch = size, batch
        self._whole_views = _shared_views(steps, visible)
        self.held = {*visible, *self._whole_views.values()}
        self._layouts: dict[int, Layout] = {}
        self._open: list[Step] = []
        self._inside: set[int] = set()
        self._inputs: set[int] = set()
        # Whole steps that wait for the open stage, and their outputs.
        self._after: list[Step] = []
        self._waiting: set[int] = set()

    def add(self, step: Step) -> None:
        operation = step.operation
        if step.outputs[0] in self._whole_views:
            return self._add_whole(step, self._sharding(step))
        learning = zip(step.operands, operation.operands, strict=True)
        watched = [value for value, meta in learning if meta.requires_grad and value in self.held]
        is_blocked = self._waiting.intersection(step.operands) or self._inside.intersection(watched)
        sharding = None if is_blocked else self._sharding(step)
        is_apart = self._open and self._open[0].operation.mode != operation.mode
        if sharding is None or is_apart or len(self._inputs) > _MOST_INPUTS:
            if self._sharding(step, ()) is None:
                return self._add_whole(step, None)
            self.close()
            sharding = self._sharding(step)
        if sharding is None or (operation.is_view and step.operands[0] not in self._inside):
            return self._add_whole(step, sharding)
        self._open.append(step._replace(sharding=sharding))
        self._inputs.update(each for each in step.operands if each not in self._inside)
        self._inside.update(step.outputs)
        self._layouts.update(zip(step.outputs, sharding.outputs, strict=True))
        self._batch = sharding.outputs[0].batch
        return None

    def close(self) -> None:
        self.parts += [self._open] * bool(self._open) + self._after
        self._open, self._after = [], []
        self._inside, self._inputs, self._waiting = set(), set(), set()

    def _sharding(self, step: Step, inside: Any = None) -> Sharding | None:
        """One that agrees with the operands that are `inside` the stage."""
        inside = self._inside if inside is None else inside
        operation, known = (
            step.operation,
            [(n, v) for n, v in enumerate(step.operands) if v in self._layouts],
        )
        seeds = (
            (place, value)
            for place, value in known
            if value in inside
            or operation.starts
            or operation.operands[place].numel >= _FEWEST_VALUES
        )
        found = [operation.carrying(place, self._layouts[value]) for place, value in seeds]
        fresh = operation.starting(self._size, self._batch)
        # A cheap one along another dimension, such as a lookup of positions, would end the stage.
        if fresh and (operation.macs or not self._open or fresh.outputs[0].batch == self._batch):
            found.append(fresh)
        for each in found:
            if each and all(each.operands[n] == self._layouts[v] for n, v in known if v in inside):
                return each
        return None

    def _add_whole(self, step: Step, sharding: Sharding | None) -> None:
        if sharding is not None:
            self._layouts.update(zip(step.outputs, sharding.outputs, strict=True))
        step = step._replace(copies=step.operation.in_place)
        if any(each in self._inside or each in self._waiting for each in step.operands):
            self._after.append(step)
            self._waiting.update(step.outputs)
        else:
            self.parts.append(step)


def _shared_views(steps: list[Step], visible: Sequence[int]) -> dict[int, int]:
    """The views, with their bases, of memory that Python holds twice, or holds expanded."""
    bases: dict[int, int] = {}
    holders: collections.Counter[int] = collections.Counter()
    for operation, operands, outputs, *_ in steps:
        for value, meta in zip(outputs, operation.outputs, strict=True):
            if operation.is_view:
                bases[value] = bases.get(operands[0], operands[0])
            if value in visible:
                holders[bases.get(value, value)] += 1 + is_expanded(meta)
    return {value: base for value, base in bases.items() if holders[base] > 1}


def is_expanded(meta: Meta) -> bool:
    return any(n > 1 and not step for n, step in zip(meta.shape, meta.strides, strict=True))


def _stage(
    steps: list[Step],
    metas: list[Meta],
    needed: set[int],
    held: set[int],
    saved: set[int],
    size: int,
    sync: bool,
    model: str,
) -> Stage:
    inputs: dict[Port, int] = {}
    # For each value of its own, whether it surely has its own memory in a worker too.
    is_own: dict[int, bool] = {}
    found, outputs = [], []
    for step in steps:
        operation, sharding = step.operation, step.sharding
        assert sharding is not None
        operands = tuple(
            value
            if value in is_own
            else ~inputs.setdefault(Port(value, metas[value], layout), len(inputs))
            for value, layout in zip(step.operands, sharding.operands, strict=True)
        )
        copies = operation.in_place and not is_own.get(operands[0])
        found.append(step._replace(operands=operands, copies=copies))
        for value, layout in zip(step.outputs, sharding.outputs, strict=True):
            is_own[value] = not operation.is_view and operation.kind not in ("reshape", "copy")
            outputs += [Port(value, metas[value], layout)] * (value in needed)
        # One row has no statistics of its own.
        sync |= operation.kind == "batch_norm" and sharding.outputs[0].batch < 2 * size
    reached = [place for place, port in enumerate(outputs) if port.value in held]
    read = [place for place in reached if outputs[place].value in saved]
    return Stage(steps[0].operation.mode, [*inputs], found, outputs, sync, reached, read, model)
