"""Compiles expressions for csrc/pointwise/program.c, and runs them over tensors."""

from __future__ import annotations

import array
import collections
import functools
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.ir import expression
from nano_accel.ir.expression import Expression
from nano_accel.ir.strides import Sizes, broadcast_strides, contiguous_strides
from nano_accel.ops.fusion import Unfit
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library, torch_private

# As `Instruction` in csrc/api/pointwise.h.
_INSTRUCTION = struct.Struct("=7i2f")
_ROW_DIMENSIONS = 4
_UNSTORED = "load", "constant", *expression.BY_ROWS
_LARGEST_FLOAT = torch.finfo(torch.float32).max


class Form(NamedTuple):
    """How an operand lies in memory. It is broadcast to the program's shape."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype = torch.float32


Operand = tuple[int, Form]


def read(tensor: Tensor) -> Operand:
    form = tuple.__new__(
        Form, (tensor.shape, tensor.stride(), tensor.dtype)
    )  # it is called so often
    return torch_private.address_to_read(tensor), form


class Program:
    """It stores each of `stores` in its slot, and sums each of `sums` into its smaller one."""

    def __init__(self, stores: Mapping[int, Expression], sums: Mapping[int, Expression]) -> None:
        roots = [*stores.values(), *sums.values()]
        parts = expression.in_order(roots)
        self.slots = [*sorted(expression.slots_in(roots)), *stores, *sums]
        self.needs_whole_rows = any(root.needs_whole_rows for root in roots)
        self._sums = len(sums)
        self._code, self._registers = _assembled(self._steps(parts, stores, sums))
        self._length = len(self._code) // _INSTRUCTION.size
        self._tables = functools.lru_cache(maxsize=2048)(self._make_tables)

    def run(
        self, shape: Sizes, order: Sizes, operands: Mapping[int, Operand], rows: LiveRows | None
    ) -> None:
        """With `rows`, or with `needs_whole_rows`, `order` must end in the last dimension."""
        native_library.call("run_program", self.call(shape, order, operands, rows))

    def call(
        self,
        shape: Sizes,
        order: Sizes,
        operands: Mapping[int, Operand],
        rows: LiveRows | None,
        keeps_last: bool = False,
    ) -> tuple[Any, ...]:
        """As `ProgramCall`. With `keeps_last`, its columns are the last dimension's alone."""
        addresses, forms = zip(*map(operands.__getitem__, self.slots), strict=True)
        space, table = self._tables(shape, order, forms, rows is not None, keeps_last)
        live = () if rows is None else (rows.flags.data_ptr(),)
        return self._code, self._length, space, table, array.array("q", addresses + live)

    def _steps(
        self,
        parts: list[Expression],
        stores: Mapping[int, Expression],
        sums: Mapping[int, Expression],
    ) -> list[_Step]:
        place = {slot: place for place, slot in enumerate(self.slots)}
        uses = collections.Counter(each for part in parts for each in part.arguments)
        uses.update([*stores.values(), *sums.values()])
        steps: dict[object, _Step] = {}
        for part in parts:
            step = _Step(
                part, expression.RUNS_AS.get(part.operation, part.operation), part.arguments
            )
            for product, other in (part.arguments, part.arguments[::-1]) * (step.name == "add"):
                if product.operation == "mul" and uses[product] == 1 and step.name == "add":
                    step = _Step(part, "mul_add", (*product.arguments, other))
                    del steps[product]
            own = [place[slot] for slot, each in stores.items() if each is part]
            if step.name == "load":
                step = step._replace(memory=place[int(part.low)])
            elif own and step.name not in _UNSTORED:
                step = step._replace(memory=own.pop())
            steps[part] = step
            for memory in own:
                steps[memory] = _Step(None, "copy", (part,), memory)
            for memory in (place[slot] for slot, each in sums.items() if each is part):
                steps[memory] = _Step(None, "accumulate", (part,), memory)
        return [*steps.values()]

    def _make_tables(
        self, shape: Sizes, order: Sizes, forms: Sequence[Form], skips: bool, keeps_last: bool
    ) -> tuple[array.array[int], array.array[int]]:
        """`Space` and each `Operand`, as in csrc/api/pointwise.h."""
        sums = [0] * (len(forms) - self._sums)
        sums += [math.prod(form.shape) for form in forms[len(sums) :]]
        if skips:
            flags = (*shape[:-1], 1)
            forms = [*forms, Form(flags, contiguous_strides(flags), torch.bool)]
            sums.append(0)
        by_operand = [broadcast_strides(form.shape, form.strides, len(shape)) for form in forms]
        dims = [(shape[dim], [strides[dim] for strides in by_operand]) for dim in order]
        dims = _coalesced(dims, self.needs_whole_rows or skips or keeps_last)
        if len(dims) > _ROW_DIMENSIONS + 1:
            raise Unfit
        dims = [(1, [0] * len(forms))] * (_ROW_DIMENSIONS + 1 - len(dims)) + dims
        table = array.array("q")
        for place, start in zip(range(len(forms)), itertools.accumulate([0, *sums]), strict=False):
            table.extend(strides[place] for _, strides in dims)
            table.extend((forms[place].dtype.itemsize, sums[place], start))
        counts = self._registers, len(forms), sum(sums), len(forms) - 1 if skips else -1
        return array.array(
            "q", [*(size for size, _ in dims), self.needs_whole_rows, *counts]
        ), table


class _Step(NamedTuple):
    result: Expression | None
    name: str
    arguments: tuple[Expression, ...]
    memory: int = -1


def _assembled(steps: list[_Step]) -> tuple[array.array[int], int]:
    """Gives the code, and how many registers it needs."""
    last_use = {each: number for number, step in enumerate(steps) for each in step.arguments}
    registers: dict[Expression | None, int] = {}
    free: list[int] = []
    code, count = b"", 0
    for number, step in enumerate(steps):
        # Never an argument's register: that may hold one vector for a whole row.
        registers[step.result] = own = free.pop() if free else count
        count = max(count, own + 1)
        arguments = [registers[each] for each in step.arguments] + [0] * (4 - len(step.arguments))
        numbers = (step.result.low, step.result.high) if step.result else (0, 0)
        numbers = (n * math.inf if abs(n) > _LARGEST_FLOAT else n for n in numbers)  # type: ignore[assignment]
        operation = native_library.call("program_operation", step.name.encode())
        assert operation >= 0, f"the library has no operation {step.name!r}"
        code += _INSTRUCTION.pack(operation, own, *arguments, step.memory, *numbers)
        ended = {each for each in step.arguments if last_use[each] == number}
        free += [registers[each] for each in ended] + [own] * (step.result not in last_use)
    return array.array("B", code), count


def _coalesced(dims: list[tuple[int, list[int]]], keeps_last: bool) -> list[tuple[int, list[int]]]:
    """Merges neighbours that every operand walks as one. Each has its size, and its strides."""
    last = dims[len(dims) - keeps_last :]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in dims[: len(dims) - keeps_last]:
        if merged and merged[-1][1] == [size * step for step in strides]:
            merged[-1] = merged[-1][0] * size, strides
        elif size > 1:
            merged.append((size, strides))
    return merged + last
