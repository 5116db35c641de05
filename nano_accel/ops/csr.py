"""Linear layers and 1x1 convolutions whose weight is mostly zeros. csrc/csr has the method.

The output and the input's gradient skip the zeros that the weight has at that moment, so no mask
can make them wrong. Only the weight's gradient goes by a mask, and only where its owner allows it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import gemm, layouts
from nano_accel.ops.candidates import Candidates, gemm_dtype
from nano_accel.ops.convolution_algorithms import ConvShape, plain_backward
from nano_accel.ops.rows import Rows
from nano_accel.system import autograd, native_library, torch_private

# With more nonzeros than this, the kernels are not even timed.
_MOST_DENSITY = 0.5
# Densities within a quarter of an octave share a tuning key, as do all below the lowest.
_BUCKETS_PER_OCTAVE, _LOWEST_BUCKET = 4, 1 / 64
# With this many times the expected nonzeros, a product runs dense.
_HEADROOM = 1.25


class Pruning(NamedTuple):
    """What is known of one call's weight."""

    # The fraction of nonzeros to expect. If it is wrong, only time is lost.
    density: float
    # It has the weight's shape and strides. None if the weight's gradient is always needed whole.
    mask: Tensor | None = None
    # Asked during backward: the mask outside which nobody will see the gradient, if there is one.
    mask_now: Callable[[], Tensor | None] = lambda: None
    # Is given a gradient that was computed with that mask.
    on_masked: Callable[[Tensor], None] = lambda _: None


def is_worth(density: float) -> bool:
    return density <= _MOST_DENSITY and native_library.loaded() is not None


def linear_candidates(dense: Candidates, fastest: str, pruning: Pruning) -> Candidates | None:
    weight, rows = dense.operands[1], dense.rows
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        return None
    return _offer(dense, fastest, pruning, functools.partial(_linear, rows))


def convolution_candidates(dense: Candidates, fastest: str, pruning: Pruning) -> Candidates | None:
    bound = (each for own in dense.implementations.values() for each in getattr(own, "args", ()))
    s, weight = next((x for x in bound if isinstance(x, ConvShape)), None), dense.operands[1]
    if s is None or weight.shape[1:] != (s.in_channels, 1, 1) or not weight.is_contiguous():
        return None
    if any(side.padding or side.extra_padding for side in (s.y, s.x)):
        return None
    return _offer(dense, fastest, pruning, functools.partial(_Pointwise.apply, s))


def _offer(
    dense: Candidates, fastest: str, pruning: Pruning, run: Callable[..., Tensor]
) -> Candidates | None:
    if gemm_dtype(*dense.operands) is not torch.float32:
        return None
    own_weight = dense.operands[1]

    def ours(x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        if weight is own_weight:
            return run(pruning, x, weight, bias)
        # The tuner times an alias, whose gradient nobody sees.
        return run(Pruning(pruning.density, mask_now=lambda: pruning.mask), x, weight, bias)

    steps = math.ceil(math.log2(max(pruning.density, _LOWEST_BUCKET)) * _BUCKETS_PER_OCTAVE)
    key = f"{2 ** (steps / _BUCKETS_PER_OCTAVE):.1%} of {magnitude(own_weight.numel())} weights"
    key += f" in {dense.key}"
    if own_weight.requires_grad and pruning.mask is None:
        key += " with a dense gradient"
    theirs = dense.implementations[fastest]
    if dense.rows is not None:
        theirs = functools.partial(theirs, rows=dense.rows)
    implementations = {fastest: theirs, "CSR": ours}
    native = {*dense.native, "CSR"}
    return dense._replace(
        key=key, implementations=implementations, native=native, timed=None, then=None
    )


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, density: float, rows: Rows | None = None
) -> Tensor:
    """`x @ weight.T + bias`. `x` is contiguous.

    If `rows` lists some rows of `x`, in rising order, the others become zeros.
    """
    bias, size = layouts.as_floats(bias), (len(x), len(weight))
    out = layouts.floats(*size) if rows is None else x.new_zeros(size)
    shape, is_transposed = _shape(x, weight, density, rows), weight.t().is_contiguous()
    weight = weight if is_transposed else weight.contiguous()
    if shape[0] and not native_library.call(
        "spmm", x, weight, is_transposed, bias, out, rows and rows.index, shape
    ):
        return gemm.multiply(x, weight.t(), bias, torch.float32, rows)
    return out


def weight_gradient(
    grad: Tensor, x: Tensor, mask: Tensor | None, pruning: Pruning, rows: Rows | None = None
) -> Tensor:
    """`grad[rows].T @ x[rows]`, which may be left 0 where `mask` is false."""
    if mask is not None and mask.is_contiguous():
        out, shape = layouts.floats(*mask.shape), _shape(x, mask, pruning.density, rows)
        if native_library.call("sddmm", grad, x, mask, out, rows and rows.index, shape):
            pruning.on_masked(out)
            return out
    if rows is None:
        return gemm.multiply(grad.t(), x, None, torch.float32)
    return gemm.multiply_transposed(grad, x, rows)


def _shape(x: Tensor, weight: Tensor, density: float, rows: Rows | None) -> tuple[int, ...]:
    """As `CsrShape` in csrc/api/csr.h."""
    most_nonzeros = math.ceil(weight.numel() * density * _HEADROOM)
    return len(x) if rows is None else rows.count, *weight.shape, most_nonzeros


def _linear(rows: Rows | None, pruning: Pruning, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    if x.dim() == 2:
        return _Linear.apply(rows, pruning, x, weight, bias)
    sides = zip(x.stride(), x.stride()[1:-1], x.shape[1:], strict=False)
    if not (weight.requires_grad or all(outer == step * size for outer, step, size in sides)):
        x = x.contiguous()  # plain takes `bmm`, whose gradient is contiguous
    output = _Linear.apply(rows, pruning, x.reshape(-1, x.shape[-1]), weight, bias)
    return torch_private.unsafe_view(output, (*x.shape[:-1], len(weight)))


class _Linear(autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Rows | None, pruning: Pruning, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        # As in plain, each is kept only if the other's gradient needs it.
        needs_x, needs_weight = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.pruning = pruning
        ctx.transposed = x.stride() == (1, len(x)), not weight.is_contiguous()
        return multiply(gemm.rows_of(x), weight, bias, pruning.density, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, density = ctx.saved_tensors, gemm.rows_of(grad), ctx.pruning.density
        x = None if x is None else gemm.rows_of(x)
        is_ours = layouts.can_take(grad)
        rows = gemm.nonzero_rows(grad, x) if is_ours else None
        rows = rows if rows and rows.count < len(grad) else None
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = multiply(grad, weight.t(), None, density, rows) if is_ours else grad.mm(weight)
            grad_x = grad_x.t().contiguous().t() if ctx.transposed[0] else grad_x
        if x is not None:
            mask, (left, right) = ctx.pruning.mask_now(), (grad, x)
            if ctx.transposed[1]:
                mask, left, right = None if mask is None else mask.t(), x, grad
            grad_weight = (
                weight_gradient(left, right, mask, ctx.pruning, rows)
                if is_ours
                else left.t().mm(right)
            )
            grad_weight = grad_weight.t() if ctx.transposed[1] else grad_weight
        grad_bias = gemm.bias_gradient(grad) if ctx.needs_input_grad[4] else None
        return None, None, grad_x, grad_weight, grad_bias


def _pixels(image: Tensor, s: ConvShape | None = None) -> Tensor:
    """A row for each pixel, or for each that the convolution `s` reads."""
    read = image if s is None else image[:, :, :: s.y.stride, :: s.x.stride]
    return gemm.rows_of(read.permute(0, 2, 3, 1))


def _image(pixels: Tensor, s: ConvShape) -> Tensor:
    # Detached, because autograd forbids in-place changes to a view made in a `Function`.
    return pixels.view(s.images, s.y.out_size, s.x.out_size, -1).permute(0, 3, 1, 2).detach()


class _Pointwise(autograd.Function):
    """A 1x1 convolution of an NHWC image is a linear layer on its pixels."""

    @staticmethod
    def forward(
        ctx: Any, s: ConvShape, pruning: Pruning, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.shape, ctx.pruning = s, pruning
        return _image(multiply(_pixels(x, s), weight.flatten(1), bias, pruning.density), s)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), s, wanted = ctx.saved_tensors, ctx.shape, ctx.needs_input_grad[2:]
        if not layouts.can_take(grad):
            return None, None, *plain_backward(x, weight, grad, wanted, s)
        grad, density = _pixels(grad), ctx.pruning.density
        grad_x = grad_weight = None
        if wanted[0]:
            grad_x = _image(multiply(grad, weight.flatten(1).t(), None, density), s)
            if grad_x.shape != x.shape:
                read, grad_x = grad_x, layouts.new_image(x, *x.shape).zero_()
                grad_x[:, :, :: s.y.stride, :: s.x.stride] = read
        if wanted[1]:
            mask = ctx.pruning.mask_now()
            mask = None if mask is None else mask.flatten(1)
            grad_weight = weight_gradient(grad, _pixels(x, s), mask, ctx.pruning).view(weight.shape)
        return None, None, grad_x, grad_weight, gemm.bias_gradient(grad) if wanted[2] else None
