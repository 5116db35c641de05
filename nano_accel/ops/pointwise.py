"""A chain of pointwise operations and row reductions as one kernel. Backward computes it again."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir import expression
from nano_accel.ir.expression import Expression, load
from nano_accel.ir.strides import Sizes, dense_strides, order_of
from nano_accel.ops import program
from nano_accel.ops.fusion import Forward, Gradients, Kernel
from nano_accel.ops.program import Form, Operand, Program
from nano_accel.ops.rows import LiveRows
from nano_accel.system import torch_private

# A larger operand that is broadcast gets a whole gradient, which PyTorch sums.
_MOST_SUMS = 1 << 16
# Slots are the operands' places. The result's gradient is -1, and each output is below that.
GRAD = -1


def output_slot(slot: int) -> int:
    return -2 - slot


class Pointwise(Kernel):
    """`learning` has the operands that can get a gradient. Any of them may be bf16."""

    # Of the result. The arithmetic is float32's.
    dtype = torch.float32

    def __init__(self, root: Expression, shape: Sizes, learning: Collection[int]) -> None:
        self.root, self.shape = root, shape
        self._forward = compiled(((output_slot(0), root),), ())
        self._loaded = self._forward.slots[:-1]
        self.needs_whole_rows = self._forward.needs_whole_rows
        self.saves, self.carries = _needed(root, tuple(learning)), expression.carried(root)

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        slots = {slot: program.read(operands[slot]) for slot in self._loaded}
        forms = tuple([form for _, form in slots.values()])
        order = _order(self.shape, forms, self.needs_whole_rows or rows is not None)
        return self.run_forward(slots, order, rows)

    def run_forward(
        self, slots: dict[int, Operand], order: Sizes, rows: LiveRows | None
    ) -> Forward:
        forms = {slot: form for slot, (_, form) in slots.items()}
        output = _new(slots, 0, _dense(self.shape, order, self.dtype))
        self._forward.run(self.shape, order, slots, rows)
        return Forward(output, (), (order, forms))

    def prepared(self, slots: dict[int, Operand], rows: LiveRows | None) -> tuple[Forward, Any]:
        """A contiguous result, and the `ProgramCall` with which another kernel is to compute it."""
        forms, order = {n: form for n, (_, form) in slots.items()}, tuple(range(len(self.shape)))
        forward = Forward(_new(slots, 0, _dense(self.shape, order)), (), (order, forms))
        return forward, self._forward.call(self.shape, order, slots, rows, keeps_last=True)

    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients:
        found = self.run_backward(derivatives(self.root, wanted), {}, operands, state, grad, rows)
        return [found.get(place) for place in range(len(wanted))]

    def run_backward(
        self,
        expressions: Mapping[int, Expression],
        slots: dict[int, Operand],
        operands: Sequence[Any],
        state: Any,
        grad: Tensor,
        rows: LiveRows | None,
    ) -> dict[int, Tensor]:
        """Gives the value of each expression, in the shape of the operand whose slot it has."""
        (order, forms), found = state, {}
        stores, sums, summed_later = [], [], []
        for slot, each in expressions.items():
            own = forms[slot].shape
            if own == self.shape and each is _GRAD:
                found[slot] = grad
            elif own == self.shape:
                found[slot] = _new(slots, slot, _like(forms[slot], order))
                stores.append((output_slot(slot), each))
            elif math.prod(own) <= _MOST_SUMS:
                found[slot] = _new(slots, slot, _dense(own, tuple(range(len(own)))))
                sums.append((output_slot(slot), each))
            else:
                found[slot] = _new(slots, slot, _dense(self.shape, order))
                stores.append((output_slot(slot), each))
                summed_later.append(slot)
        if stores or sums:
            code, slots[GRAD] = compiled(tuple(stores), tuple(sums)), program.read(grad)
            slots |= {n: program.read(operands[n]) for n in code.slots if n not in slots}
            code.run(self.shape, order, slots, rows)
        return found | {slot: found[slot].sum_to_size(forms[slot].shape) for slot in summed_later}


_GRAD = load(GRAD)


@functools.lru_cache(maxsize=1024)
def compiled(stores: Any, sums: Any) -> Program:
    return Program(dict(stores), dict(sums))


@functools.lru_cache(maxsize=1024)
def derivatives(root: Expression, wanted: tuple[bool, ...]) -> dict[int, Expression]:
    used = expression.slots_in([root])
    return expression.gradients(root, _GRAD, [n for n, w in enumerate(wanted) if w and n in used])


@functools.lru_cache(maxsize=1024)
def _needed(root: Expression, learning: tuple[int, ...]) -> set[int]:
    return expression.slots_in(expression.gradients(root, _GRAD, learning).values()) - {GRAD}


def _new(slots: dict[int, Operand], slot: int, form: Form) -> Tensor:
    tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="cpu")
    slots[output_slot(slot)] = torch_private.storage_address(tensor), form
    return tensor


@functools.lru_cache(maxsize=4096)
def _dense(shape: Sizes, order: Sizes, dtype: torch.dtype = torch.float32) -> Form:
    return Form(tuple(shape), dense_strides(shape, order), dtype)


@functools.lru_cache(maxsize=4096)
def _like(form: Form, order: Sizes) -> Form:
    """A gradient lies as its tensor does, so that the operator before this one finds its layout."""
    return _dense(form.shape, order_of(form.strides) if all(form.strides) else order, form.dtype)


@functools.lru_cache(maxsize=4096)
def _order(shape: Sizes, forms: tuple[Form, ...], ends_in_last: bool) -> Sizes:
    """That of an operand of the whole shape: a channels-last one, if there is any."""
    whole = [form.strides for form in forms if form.shape == shape and all(form.strides)]
    whole.sort(key=lambda strides: len(shape) < 3 or shape[1] == 1 or strides[1] != 1)
    order = order_of(whole[0]) if whole else tuple(range(len(shape)))
    last = len(shape) - 1
    return (*(dim for dim in order if dim != last), last) if ends_in_last else order
