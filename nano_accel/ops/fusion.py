"""Puts a kernel that stands for several of PyTorch's operators into autograd's graph."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.fallback import FirstMemory, overwrite, recomputed
from nano_accel.ops.rows import LiveRows, current
from nano_accel.system import autograd, copy_on_write
from nano_accel.system.backend_flags import BackendFlags

_LEARNS, _FORM = attrgetter("requires_grad"), attrgetter("shape", "dtype")
Gradients = Sequence[Tensor | None]
# Is told when PyTorch's operators stand in for an operator's kernel: with its error, or with None
# for a second derivative.
OnFallback = Callable[[str, Exception | None], None]


class Unfit(Exception):
    """The kernel leaves these operands to PyTorch's operators."""


@dataclasses.dataclass
class Forward:
    """A forward pass's result, and the further tensors and values that its backward needs."""

    output: Tensor
    kept: tuple[Tensor, ...] = ()
    state: Any = None
    # The watched tensors as they were.
    snapshots: Sequence[Tensor] = ()


class Kernel(abc.ABC):
    # The operands on which the gradients depend. Backward gets None for the others.
    saves: Collection[int]
    # Those that forward updates, as BatchNorm does its statistics.
    writes: Collection[int | None] = ()
    # Those from which a NaN or an infinity always reaches that row of the result.
    carries: Collection[int] = ()

    @abc.abstractmethod
    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        """`keeps` says whether a backward pass may follow."""

    @abc.abstractmethod
    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients: ...

    def replaying(self, state: Any) -> contextlib.AbstractContextManager[Any]:
        """Inside, PyTorch's operators repeat the forward pass that gave `state`."""
        return contextlib.nullcontext()


@dataclasses.dataclass
class Fusion:
    """A kernel in one place of a graph."""

    operator: str
    kernel: Kernel
    # The same in PyTorch's operators.
    plain: Callable[..., Tensor]
    # The kernel's, and those that plain saves and the user can change: that must raise here too.
    saves: Collection[int]
    saves_output: bool
    # The operands that plain saves and the user can reach. A write past autograd changes only
    # those in plain's backward, but everything that a kernel computes from them again.
    watched: Sequence[int] = ()

    def run(
        self,
        operands: Sequence[Tensor],
        rows: LiveRows | None,
        keeps: bool,
        told: OnFallback,
        ready: Forward | None = None,
    ) -> Forward:
        """`ready` is the kernel's result, if that has been computed already."""
        if not (torch.is_grad_enabled() and any(map(_LEARNS, operands))):
            forward = ready or self.kernel.forward(operands, rows, keeps)
            forward.snapshots = self.watched_among(operands, forward.output) if keeps else []
            return forward
        results = [ready] if ready else []
        _Fused.apply((self, rows, told, results), *operands)
        return results.pop()

    def watched_among(self, operands: Sequence[Tensor], output: Tensor) -> list[Tensor]:
        return [operands[place] for place in self.watched] + [output] * self.saves_output


class _Fused(autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: tuple[Fusion, Any, Any, list[Forward]], *operands: Tensor
    ) -> Tensor:
        fusion, rows, told, results = given
        if not results:
            results.append(fusion.kernel.forward(operands, rows, True))
        (forward,) = results
        firsts = []
        if fusion.watched or fusion.saves_output:
            # Skipped rows may be filled in later, which needs memory of their own.
            copy = copy_on_write.copy_of if rows is None else Tensor.clone
            forward.snapshots = [*map(copy, fusion.watched_among(operands, forward.output))]
            firsts = [FirstMemory.of(operands[place]) for place in fusion.watched]
        saved = [each if place in fusion.saves else None for place, each in enumerate(operands)]
        output = forward.output if fusion.saves_output else None
        ctx.save_for_backward(*saved, output, *forward.snapshots, *forward.kept)
        ctx.own = fusion, rows, forward.state, [*map(_FORM, operands)]
        ctx.for_fallback = told, firsts, BackendFlags.now()
        return forward.output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (fusion, rows, state, forms), saved = ctx.own, ctx.saved_tensors
        operands, (output, *rest) = saved[: len(forms)], saved[len(forms) :]
        watched = fusion.watched_among(operands, output)
        snapshots, kept = rest[: len(watched)], rest[len(watched) :]
        wanted, rows = ctx.needs_input_grad[1:], current(rows)
        told, firsts, flags = ctx.for_fallback
        is_same = all(map(copy_on_write.is_unchanged, watched, snapshots))
        if is_same and layouts.can_take(grad):
            try:
                given = kept, state, grad.resolve_neg(), wanted, rows
                return None, *fusion.kernel.backward(operands, *given)
            except Unfit:
                pass
            except Exception as error:
                told(fusion.operator, error)
        elif torch.is_grad_enabled():
            told(fusion.operator, None)
        operands = [None if n in fusion.kernel.writes else each for n, each in enumerate(operands)]
        whole = [
            torch.zeros(shape, dtype=dtype, device="cpu") if each is None else each
            for each, (shape, dtype) in zip(operands, forms, strict=True)
        ]
        plain = fusion.plain
        if not is_same:
            for place, snapshot in zip(fusion.watched, snapshots, strict=False):
                # Contiguous, so that no operator saves a copy of it instead.
                before = snapshot.detach().clone(memory_format=torch.contiguous_format)
                whole[place] = layouts.with_values(whole[place], before)
            plain = functools.partial(_then_overwritten, fusion, watched, firsts)
        if rows is not None:
            whole = [_without_gaps(each, rows, grad.shape[:-1]) for each in whole]
        with flags.entered(), fusion.kernel.replaying(state):
            return None, *recomputed(plain, whole, wanted, grad)


def _then_overwritten(
    fusion: Fusion, watched: list[Tensor], firsts: list[FirstMemory | None], *operands: Tensor
) -> Tensor:
    """Runs plain's operators on the earlier values, and then does what the user has done."""
    output = fusion.plain(*operands)
    own = fusion.watched_among(operands, output)
    for target, source, first in itertools.zip_longest(own, watched, firsts):
        overwrite(target, source, first)
    return output


def _without_gaps(operand: Tensor, rows: LiveRows, leading: torch.Size) -> Tensor:
    """PyTorch computes every row, and might divide by a skipped row's zeros."""
    if operand.shape[:-1] != leading or not operand.is_floating_point() or not rows.count:
        return operand
    flat = operand.detach().reshape(-1, operand.shape[-1])
    is_gap = ~rows.flags[:, None] & ~flat.any(1, keepdim=True)
    return operand + torch.where(is_gap, flat[rows.index[0]], 0).view(operand.shape)
