"""A stage: operations that every worker runs on its own rows, with no other worker's in between."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split.operation import Mode, Operation, Sharding
from nano_accel.distributed.split.rows import Layout, Rows
from nano_accel.graph.nodes import Meta

_keys = itertools.count()


class Port(NamedTuple):
    """An input or an output, by its value's number. Without a layout, every worker has all."""

    value: int
    meta: Meta
    layout: Layout | None


class Step(NamedTuple):
    """In a stage, the input at place p has the number ~p."""

    operation: Operation
    operands: tuple[int, ...]
    outputs: tuple[int, ...]
    sharding: Sharding | None = None
    # It works in place, on memory that may be another value's.
    copies: bool = False

    def run(self, operands: list[Tensor], rows: Rows | None, **more: Any) -> Sequence[Tensor]:
        if self.copies:
            operands[0] = operands[0].clone()
        result = self.operation(operands, self.operation.shape_for(rows, self.sharding), **more)
        return (result,) if isinstance(result, Tensor) else result


@dataclasses.dataclass(eq=False)
class Stage:
    mode: Mode
    inputs: list[Port]
    steps: list[Step]
    outputs: list[Port]
    # Whether BatchNorm takes the statistics of all the workers' rows.
    synchronises: bool
    # The places of the outputs that Python can reach.
    held: Collection[int]
    # Of those, the ones that plain saves for backward.
    saved_outputs: Collection[int]
    # The name of the model whose call it is part of.
    model: str
    key: int = dataclasses.field(default_factory=_keys.__next__)

    @functools.cached_property
    def has_norm(self) -> bool:
        return any(step.operation.kind == "batch_norm" for step in self.steps)

    @functools.cached_property
    def written(self) -> list[int]:
        """The places of the inputs that it updates."""
        return [~step.operands[place] for step in self.steps for place in step.operation.writes]

    @functools.cached_property
    def saved_inputs(self) -> set[int]:
        """The places of the inputs whose values plain's backward may read."""
        saved = (step.operands[n] for step in self.steps for n in step.operation.saves)
        views = {
            v: step.operands[0]
            for step in self.steps
            if step.operation.is_view
            for v in step.outputs
        }
        return {~base for value in saved if (base := base_of(value, views)) < 0} - {*self.written}

    def saves(self, place: int, outputs: Collection[int]) -> bool:
        """Whether plain would save that input for a backward from those outputs."""
        return any(
            ~place in (step.operands[n] for n in step.operation.saves)
            and any(self._is_reached(value, outputs) for value in step.outputs)
            for step in self.steps
        )

    @functools.cached_property
    def tables(self) -> dict[int, bool]:
        """The inputs that are only looked up, and whether each is to have a sparse gradient."""
        found: dict[int, set[bool | None]] = {}
        for operation, operands, *_ in self.steps:
            for place, value in enumerate(operands):
                is_table = operation.kind == "lookup" and place == 1
                found.setdefault(value, set()).add(operation.kwargs["sparse"] if is_table else None)
        return {~v: all(uses) for v, uses in found.items() if v < 0 and None not in uses}

    @functools.cached_property
    def reach(self) -> dict[int, frozenset[int]]:
        """For each value, the places of the outputs whose gradients reach it."""
        found = {
            p.value: frozenset([n]) for n, p in enumerate(self.outputs) if p.meta.requires_grad
        }
        for operation, operands, outputs, *_ in reversed(self.steps):
            reached = frozenset().union(*(found.get(value, ()) for value in outputs))
            for value, meta in zip(operands, operation.operands, strict=True):
                if reached and meta.requires_grad:
                    found[value] = reached.union(found.get(value, ()))
        return found

    def reached(self, outputs: Collection[int]) -> list[int]:
        """The places of the inputs that get a gradient from those outputs."""
        return [~value for value in self.reach if value < 0 and self._is_reached(value, outputs)]

    def _is_reached(self, value: int, outputs: Collection[int]) -> bool:
        return value in self.reach and not self.reach[value].isdisjoint(outputs)

    @functools.cached_property
    def _ends(self) -> list[list[int]]:
        """For each step, the values that no later one needs."""
        last = {v: n for n, step in enumerate(self.steps) for v in (*step.operands, *step.outputs)}
        ends: list[list[int]] = [[] for _ in self.steps]
        for value in last.keys() - {port.value for port in self.outputs}:
            ends[last[value]].append(value)
        return ends

    def run(
        self, inputs: Sequence[Tensor], rows: Rows, normalise: Callable[..., Tensor] | None
    ) -> list[Tensor]:
        """On one worker's rows. `normalise` gets each BatchNorm's number and its arguments."""

        def run(step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
            if normalise and step.operation.kind == "batch_norm":
                return [normalise(step.outputs[0], *step.operation.arguments(operands))]
            if step.operation.kind == "lookup" and ~step.operands[1] in self.tables:
                return step.run(operands, rows, sparse=True)
            return step.run(operands, rows)

        return self._through(run, inputs)

    def run_whole(self, inputs: Sequence[Tensor], size: int) -> list[Tensor]:
        """With the result that so many workers would have."""

        def run(step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
            if self.synchronises or step.operation.kind != "batch_norm":
                return step.run(operands, None)
            return [_by_shards(step, operands, size)]

        return self._through(run, inputs)

    def _through(self, run: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        values = {~place: each for place, each in enumerate(inputs)}
        for step, ends in zip(self.steps, self._ends, strict=True):
            results = run(step, [values[each] for each in step.operands])
            values.update(zip(step.outputs, results, strict=True))
            del results
            for each in ends:
                del values[each]
        return [values[port.value] for port in self.outputs]


def base_of(value: int, views: Mapping[int, int]) -> int:
    """`views` has the value that each view was made from."""
    while value in views:
        value = views[value]
    return value


def _by_shards(step: Step, operands: list[Tensor], size: int) -> Tensor:
    """A BatchNorm with each shard's own statistics. The running ones follow the first."""
    assert step.sharding is not None
    layout, writes, parts = step.sharding.outputs[0], step.operation.writes, []
    for rank in range(size):
        own = [x.clone() if rank and place in writes else x for place, x in enumerate(operands)]
        rows = Rows(rank, size).place(own[0], layout)
        parts.append(step.run([rows.flatten(0, 2), *own[1:]], None)[0].reshape(rows.shape))
    return torch.cat(parts, 1).flatten(0, 2)
