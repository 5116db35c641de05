"""BatchNorm or GroupNorm with the pointwise operations after it, such as a residual and a ReLU.

The norm is `(x - mean) * scale + shift`. Backward sweeps twice: for the gradients of the scale and
the shift, and then for that of `x`, with what flows through the statistics. The sweeps are the
norm's own kernels after the usual activations, and otherwise programs.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nano_accel.ir import expression
from nano_accel.ir.expression import Expression, load, make
from nano_accel.ir.strides import Sizes, dense_strides
from nano_accel.ops import layouts, norm_stages, pointwise, program
from nano_accel.ops.fusion import Forward, Gradients
from nano_accel.ops.norm_stages import ACTIVATIONS, Activation, Layer, Stages
from nano_accel.ops.program import Form, Operand
from nano_accel.ops.rows import LiveRows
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


class _Usual(NamedTuple):
    """An activation that the norm's own kernels have, and the places of what it reads."""

    activation: Activation
    residual: int | None
    slopes: int | None


def _usual_layer(root: Expression, x: int) -> _Usual | None:
    """None if anything else follows the norm."""

    def without_residual(part: Expression) -> tuple[Expression, int | None]:
        for own, other in (part.arguments, part.arguments[::-1]) * (part.operation == "add"):
            if other.operation == "load" and other.low != x:
                return own, int(other.low)
        return part, None

    inner, place = without_residual(root)
    inner, activation, slopes = _without_activation(inner)
    if activation.kind and place is None:
        inner, place = without_residual(inner)
        activation = activation._replace(follows_residual=place is not None)
    return _Usual(activation, place, slopes) if inner is normalised(load(x)) else None


def _without_activation(part: Expression) -> tuple[Expression, Activation, int | None]:
    """Its argument, itself, and the place of any slopes that are learned."""
    if part.operation in ACTIVATIONS:
        kind = ACTIVATIONS.index(part.operation)
        return part.arguments[0], Activation(kind, part.low, part.high), None
    if part.operation == "if_greater" and part.arguments[-1].arguments:
        (inner, *_, below), kind = part.arguments, ACTIVATIONS.index("leaky")
        if part is expression.leaky(inner, below.low):
            return inner, Activation(kind, below.low), None
        if (slopes := below.arguments[-1]).operation == "load" and part is expression.leaky(
            inner, slopes
        ):
            return inner, Activation(kind), int(slopes.low)
    return part, Activation(), None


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
        self._stages = stages = Stages(shape, norm.groups)
        self._usual = _usual_layer(root, norm.x)
        by_channel = stages.images, stages.channels, *[1] * (len(shape) - 2)
        self._form = Form(by_channel, dense_strides(by_channel, range(len(shape))))
        self._of_coefficients = expression.gradients(root, load(pointwise.GRAD), [_SCALE, _SHIFT])
        self._correction = make("normalise", *map(load, (norm.x, _MEAN, _SLOPE, _OFFSET)))

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        norm, stages = self.norm, self._stages
        weight, bias, mean, variance = (n if n is None else operands[n] for n in norm[1:5])
        batch, count = local.batch_of(weight), None
        if norm.training:
            running = mean, variance, norm.momentum
            if batch is None:
                found = stages.statistics(operands[norm.x], running)
            else:
                found = stages.statistics(operands[norm.x])
                found[0], count = batch.moments(found[0], stages.pixels, *running)
            mean, variance = found, found[0, 1]
        coefficients = stages.coefficients(mean, variance, weight, bias, norm.eps)
        if self._is_usual(operands):
            forward = Forward(stages.forward(self._layer(operands, coefficients), self.dtype))
        else:
            slots = {slot: program.read(operands[slot]) for slot in self._operands}
            forward = self.run_forward(slots | self._slots(coefficients, _MEAN), stages.order, None)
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
        norm, stages, (coefficients, variance) = self.norm, self._stages, kept
        (state, batch, count), corrections = state, None
        learning = [place for place in norm[1:3] if place is not None and wanted[place]]
        is_corrected = norm.training and wanted[norm.x]
        sums: Any = None
        if state is None:
            layer = self._layer(operands, coefficients)
            is_needed = layer.activation.follows_residual or layer.slopes is not None
            if learning or is_corrected or is_needed:
                sums, layer, grad = stages.gradient_sums(layer, grad)
        elif learning or is_corrected:
            slots = self._slots(coefficients, _MEAN)
            found = self.run_backward(self._of_coefficients, slots, operands, state, grad, None)
            # With one pixel nothing is summed, and one may be the gradient itself, in any layout.
            sums = layouts.as_floats(found[_SCALE]), layouts.as_floats(found[_SHIFT])
        affine: list[Tensor] = []
        if sums is not None:
            weight = None if norm.weight is None else operands[norm.weight]
            *affine, corrections = stages.corrections(variance, weight, norm.eps, sums)
            if batch is not None:
                given = batch.total(torch.stack(affine)), coefficients, variance, norm.eps, count
                corrections = norm_stages.whole_batch_corrections(*given)
        corrections = corrections if is_corrected else None
        if state is not None:
            grads = self._by_program(operands, coefficients, corrections, state, grad, wanted)
        else:
            assert self._usual is not None
            _, residual, slopes = self._usual
            grads = {residual: grad} if residual is not None and wanted[residual] else {}
            if slopes is not None and wanted[slopes]:
                grads[slopes] = (
                    sums[2].sum_to_size(operands[slopes].numel()).view_as(operands[slopes])
                )
            if wanted[norm.x]:
                grads[norm.x] = stages.input_gradient(layer, grad, corrections)
        for place, each in zip(norm[1:3], affine, strict=False):
            if place in learning:
                grads[place] = torch.add(grads[place], each) if place in grads else each
        return [grads.get(place) for place in range(len(wanted))]

    def _by_program(
        self,
        operands: Sequence[Any],
        coefficients: Tensor,
        corrections: Tensor | None,
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
    ) -> dict[int, Tensor]:
        slots = self._slots(coefficients, _MEAN)
        expressions = dict(pointwise.derivatives(self.root, wanted))
        if corrections is not None:
            slots |= self._slots(corrections, _SLOPE)
            expressions[self.norm.x] += self._correction
        return self.run_backward(expressions, slots, operands, state, grad, None)

    def _is_usual(self, operands: Sequence[Tensor]) -> bool:
        if self._usual is None or self._usual.residual is None:
            return self._usual is not None
        residual = operands[self._usual.residual]
        return residual.shape == self.shape and residual.is_floating_point()

    def _layer(self, operands: Sequence[Any], coefficients: Tensor) -> Layer:
        assert self._usual is not None
        activation, place, of_slopes = self._usual
        slopes = None
        if of_slopes is not None:
            slopes = operands[of_slopes].flatten().expand(self._stages.channels).contiguous()
        residual = None if place is None else operands[place]
        return Layer(operands[self.norm.x], coefficients, residual, activation, slopes)

    def replaying(self, state: Any) -> contextlib.AbstractContextManager[Any]:
        return patched(local, "replayed", state[1])

    def _slots(self, stacked: Tensor, first: int) -> dict[int, Operand]:
        start, step = stacked.data_ptr(), stacked.stride(0) * stacked.element_size()
        return {first + n: (start + n * step, self._form) for n in range(len(stacked))}
