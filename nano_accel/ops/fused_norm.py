"""BatchNorm or GroupNorm with the pointwise operations after it, such as a residual and a ReLU.

The norm is `(x - mean) * scale + shift` in the program. Backward sweeps twice: for the gradients of
the scale and the shift, and then for that of `x`, with what flows through the statistics.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nano_accel.ir import expression
from nano_accel.ir.expression import Expression, load, make
from nano_accel.ir.strides import Sizes, dense_strides
from nano_accel.ops import layouts, pointwise, program
from nano_accel.ops.fusion import Forward, Gradients
from nano_accel.ops.program import Form, Operand
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library
from nano_accel.system.patching import patched

# Slots past those of any operand.
_MEAN, _SCALE, _SHIFT, _SLOPE, _OFFSET = range(1000, 1005)


class Norm(NamedTuple):
    """The first five are places among the operands. `groups` is None for BatchNorm."""

    x: int
    weight: int | None
    bias: int | None
    running_mean: int | None
    running_var: int | None
    groups: int | None
    training: bool
    momentum: float
    eps: float


class Batch(Protocol):
    """A larger batch, of which a BatchNorm's input is a part."""

    def moments(
        self, own: Tensor, count: int, mean: Any, variance: Any, momentum: float
    ) -> tuple[Tensor, int]:
        """Its means and variances and its count of pixels, given the part's."""

    def total(self, sums: Tensor) -> Tensor:
        """Its gradients of the weight and the bias, given the part's."""

    def normalise(self, x: Tensor, **arguments: Any) -> Tensor:
        """`F.batch_norm` of the part, with no fusion."""


class _Local(threading.local):
    # By the id of each layer's weight.
    batches: Mapping[int, Batch] = {}
    # That of the layer that is being computed again, from copies of its operands.
    replayed: Batch | None = None

    def batch_of(self, weight: Tensor | None) -> Batch | None:
        return self.replayed or self.batches.get(id(weight))


local = _Local()


def normalised(x: Expression) -> Expression:
    return make("normalise", x, *map(load, (_MEAN, _SCALE, _SHIFT)))


class FusedNorm(pointwise.Pointwise):
    """The norm's input must be dense, with its channels last in memory."""

    def __init__(
        self,
        norm: Norm,
        root: Expression,
        shape: Sizes,
        learning: Collection[int],
    ) -> None:
        self._operands = expression.slots_in([root]) - {_MEAN, _SCALE, _SHIFT}
        super().__init__(root, shape, [*self._operands & {*learning}, _SCALE, _SHIFT])
        statistics = () if norm.training else (norm.running_mean, norm.running_var)
        own = {place for place in (*norm[:3], *statistics) if place is not None}
        self.norm, self.saves = norm, self._operands & {*self.saves} | own
        self.writes = (norm.running_mean, norm.running_var) if norm.training else ()
        images, channels = shape[0] if norm.groups else 1, shape[1]
        # As `NormShape` in csrc/api/norm.h.
        self._sizes = images, math.prod(shape) // images // channels, channels, False
        self._group_size = channels // (norm.groups or channels)
        by_channel = images, channels, *[1] * (len(shape) - 2)
        self._form = Form(by_channel, dense_strides(by_channel, range(len(shape))))
        self._order = 0, *range(2, len(shape)), 1
        self._of_coefficients = expression.gradients(root, load(pointwise.GRAD), [_SCALE, _SHIFT])
        self._correction = make("normalise", *map(load, (norm.x, _MEAN, _SLOPE, _OFFSET)))

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        norm, (images, _, channels, _) = self.norm, self._sizes
        x, weight, bias, mean, variance = (n if n is None else operands[n] for n in norm[:5])
        batch, count = local.batch_of(weight), None
        if norm.training:
            found, running = layouts.floats(images, 2, channels), (mean, variance, norm.momentum)
            own = running if batch is None else (None, None, 0.0)
            sizes = *self._sizes[:3], layouts.is_bf16(operands[norm.x])
            native_library.call("norm_statistics", x, self._group_size, found, own, sizes)
            if batch is not None:
                found[0], count = batch.moments(found[0], self._sizes[1], *running)
            mean, variance = found, found[0, 1]
        coefficients = layouts.floats(3, images, channels)
        given = mean, variance, 2 * channels, weight, bias, norm.eps
        native_library.call("norm_coefficients", *given, coefficients, self._sizes)
        slots = {slot: program.read(operands[slot]) for slot in self._operands}
        forward = self.run_forward(slots | self._slots(coefficients, _MEAN), self._order, None)
        assert variance is not None
        forward.kept, forward.state = (coefficients, variance), (forward.state, batch, count)
        return forward

    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients:
        norm, (images, _, channels, _), (coefficients, variance) = self.norm, self._sizes, kept
        slots, affine, (state, batch, count) = self._slots(coefficients, _MEAN), {}, state
        expressions = dict(pointwise.derivatives(self.root, wanted))
        learning = [place for place in norm[1:3] if place is not None and wanted[place]]
        if learning or (norm.training and wanted[norm.x]):
            sums = self.run_backward(self._of_coefficients, {**slots}, operands, state, grad, None)
            found = layouts.floats(channels), layouts.floats(channels)
            corrections = layouts.floats(2, images, channels)
            weight = None if norm.weight is None else operands[norm.weight]
            # With one pixel nothing is summed, and one may be the gradient itself, in any layout.
            dense = layouts.as_floats(sums[_SCALE]), layouts.as_floats(sums[_SHIFT])
            given = variance, 2 * channels, weight, norm.eps, *dense
            native_library.call(
                "norm_corrections", *given, self._group_size, *found, corrections, self._sizes
            )
            if batch is not None:
                torch.mul(
                    batch.total(torch.stack(found)),
                    coefficients[1] / -count,
                    out=corrections[:, 0],
                )
                corrections[0] *= (variance + norm.eps).rsqrt_()
            affine = {n: each for n, each in zip(norm[1:3], found, strict=True) if n in learning}
            if norm.training and wanted[norm.x]:
                slots |= self._slots(corrections, _SLOPE)
                expressions[norm.x] += self._correction
        grads = self.run_backward(expressions, slots, operands, state, grad, None)
        for place, each in affine.items():
            assert place is not None
            grads[place] = torch.add(grads[place], each) if place in grads else each
        return [grads.get(place) for place in range(len(wanted))]

    def replaying(self, state: Any) -> contextlib.AbstractContextManager[Any]:
        return patched(local, "replayed", state[1])

    def _slots(self, stacked: Tensor, first: int) -> dict[int, Operand]:
        start, step = stacked.data_ptr(), stacked.stride(0) * stacked.element_size()
        return {first + n: (start + n * step, self._form) for n in range(len(stacked))}
