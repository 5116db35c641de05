"""`conv2d` and `conv_transpose2d` on NHWC images: which algorithms to offer, and autograd."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import size_class
from nano_accel.ops import arithmetic, gemm, layouts
from nano_accel.ops.candidates import (
    Candidates,
    Implementation,
    Operator,
    gemm_dtype,
)
from nano_accel.ops.convolution_algorithms import (
    Algorithm,
    CoarseGemm,
    ConvShape,
    Depthwise,
    Direct,
    Im2col,
    Int16Winograd,
    Side,
    Transposable,
    Winograd,
    plain_backward,
)

# Below this, a call's fixed costs outweigh any kernel. A MAC in a thin filter costs as
# much as it would among 16 channels.
_FEWEST_MACS = 1 << 22

Pair = tuple[int, int]
Margins = tuple[int, int, int, int]
_NO_MARGINS = 0, 0, 0, 0


def candidates(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    margins: Margins | None = None,
) -> Candidates | None:
    """For an input whose memory is dense NHWC, as every implementation's result is.

    `margins` are zeros around the input, as `F.pad` takes them: left, right, top and bottom.
    """
    margins = margins or _NO_MARGINS
    s = _shape(input, weight, bias, stride, padding, dilation, groups, margins)
    return s and _offer(s, (input, weight, bias), groups, margins)


def _shape(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    margins: Margins,
) -> ConvShape | None:
    dtype = gemm_dtype(input, weight, bias)
    strides, gaps = pair(stride, 1), pair(dilation, 1)
    if dtype is None or not (_are_images(input, weight) and strides and gaps):
        return None
    (images, inputs, height, width), (out, per_group, *taps) = input.shape, weight.shape
    zeros = _zeros(padding, taps, strides, gaps)
    if zeros is None or min(margins) < 0 or type(groups) is not int or per_group * groups != inputs:
        return None
    left, right, top, bottom = map(operator.add, zeros, margins)
    y = Side.of(height, taps[0], strides[0], gaps[0], top, bottom)
    x = Side.of(width, taps[1], strides[1], gaps[1], left, right)
    s = ConvShape(images, inputs, out, y, x, dtype is torch.bfloat16)
    return s if _is_worth(s, per_group) and (bias is None or bias.shape == (out,)) else None


def _offer(
    s: ConvShape, operands: tuple[Any, ...], groups: int, margins: Margins
) -> Candidates | None:
    algorithms = _algorithms(s, groups)
    if not algorithms:
        return None
    plain = functools.partial(
        F.conv2d,
        stride=(s.y.stride, s.x.stride),
        padding=(s.y.padding - margins[2], s.x.padding - margins[0]),
        dilation=(s.y.dilation, s.x.dilation),
        groups=groups,
    )
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(_in_nhwc, plain, margins)
    }
    # Winograd's method gives up on such a weight by itself.
    is_padded = any(side.padding > 0 or side.overhang > 0 for side in (s.y, s.x))
    for name, algorithm in algorithms.items():
        stand_in = implementations["PyTorch"] if is_padded and "Winograd" not in name else None
        implementations[name] = functools.partial(_convolve, Convolution, algorithm, s, stand_in)
    if groups == 1:
        implementations |= _onednn_in_bf16(s, plain, margins)
    key = _key("depthwise conv" if groups > 1 else "conv", s) + " with margins" * any(margins)
    return Candidates(key, operands, implementations, algorithms, lowers=True)


def transposed_candidates(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Candidates | None:
    """As `candidates`, for `conv_transpose2d`: the input's gradient of a convolution."""
    dtype = gemm_dtype(input, weight, bias)
    strides, gaps = pair(stride, 1), pair(dilation, 1)
    zeros, extra = pair(padding, 0), pair(output_padding, 0)
    if dtype is None or not (_are_images(input, weight) and strides and gaps and zeros and extra):
        return None
    (images, inputs, *sizes), (filters, out, *taps) = input.shape, weight.shape
    y, x = (
        Side((size - 1) * step - 2 * zero + gap * (n - 1) + 1 + more, size, n, step, gap, zero)
        for size, n, step, gap, zero, more in zip(
            sizes, taps, strides, gaps, zeros, extra, strict=True
        )
    )
    s = ConvShape(images, out, inputs, y, x, dtype is torch.bfloat16)
    if (
        (groups, filters) != (1, inputs)
        or extra[0] >= strides[0]
        or extra[1] >= strides[1]
        or not (_is_worth(s, out) and Direct.fits(s))
        or (bias is not None and bias.shape != (out,))
    ):
        return None
    plain = functools.partial(
        F.conv_transpose2d, stride=strides, padding=zeros, output_padding=extra, dilation=gaps
    )
    algorithms: dict[str, Transposable] = {"direct": Direct, **_coarse_gemms(s)}
    theirs = functools.partial(_in_nhwc, plain, _NO_MARGINS)
    implementations: dict[str, Implementation] = {"PyTorch": theirs}
    for name, algorithm in algorithms.items():
        implementations[name] = functools.partial(
            _convolve, TransposedConvolution, algorithm, s, theirs
        )
    implementations |= _onednn_in_bf16(s, plain, _NO_MARGINS)
    key = _key("transposed conv", s)
    return Candidates(key, (input, weight, bias), implementations, algorithms, lowers=True)


def pair(value: Any, least: int) -> Pair | None:
    """A size for each side of an image, however it was given. None if PyTorch is to judge it."""
    sizes = value if isinstance(value, (tuple, list)) else (value,)
    if len(sizes) not in (1, 2) or not type(sizes[0]) is type(sizes[-1]) is int:
        return None
    return (sizes[0], sizes[-1]) if min(sizes) >= least else None


def is_safe_in_nhwc(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    *_: Any,
    **__: Any,
) -> bool:
    """Where it is not, oneDNN writes past its memory, though it is right in NCHW.

    The first case is oneDNN's issue 6035, and the second its issue 5942. Arguments that PyTorch
    will refuse count as unsafe too.
    """
    strides, zeros = pair(stride, 1), (0, 0) if isinstance(padding, str) else pair(padding, 0)
    if strides is None or zeros is None or weight.dim() < 3:
        return False
    taps = weight.shape[2:]
    if taps.numel() == 1 and max(strides) > 1 and min(weight.shape[:2]) < layouts.CHANNELS:
        return False
    return not (input.shape[-1] == 1 and zeros[-1] >= taps[-1])


def is_dense_nhwc(x: Tensor) -> bool:
    return x.dim() == 4 and x.numel() > 0 and x.is_contiguous(memory_format=torch.channels_last)


def _are_images(input: Tensor, weight: Tensor) -> bool:
    return is_dense_nhwc(input) and weight.dim() == 4 and weight.numel() > 0


def _zeros(padding: Any, taps: list[int], strides: Pair, gaps: Pair) -> Margins | None:
    if not isinstance(padding, str):
        sizes = pair(padding, 0)
        return (sizes[1], sizes[1], sizes[0], sizes[0]) if sizes else None
    if padding == "valid":
        return _NO_MARGINS
    down, across = (gap * (n - 1) for n, gap in zip(taps, gaps, strict=True))
    # Of an uneven "same" PyTorch warns, and it saves a padded copy.
    is_even = padding == "same" and strides == (1, 1) and down % 2 == across % 2 == 0
    return (across // 2, across // 2, down // 2, down // 2) if is_even else None


def _is_worth(s: ConvShape, per_group: int) -> bool:
    windows = s.images * s.y.out_size * s.x.out_size
    cost = windows * s.taps * max(s.out_channels, 16) * max(per_group, 16)
    return min(s.y.size, s.x.size, s.y.out_size, s.x.out_size) > 0 and cost >= _FEWEST_MACS


def _algorithms(s: ConvShape, groups: int) -> dict[str, Algorithm]:
    offered: dict[str, Algorithm]
    if groups > 1:
        offered = {"depthwise": Depthwise} if groups == s.in_channels == s.out_channels else {}
    else:
        offered = {"Winograd": Winograd} if Winograd.fits(s) else {"direct": Direct}
        if s.bf16:
            offered["im2col"] = Im2col
        # F(4x4, 3x3) saves more than any of the arithmetics.
        if "direct" in offered or s.y.taps == 1:
            offered |= _coarse_gemms(s)
        elif arithmetic.INT16 in arithmetic.allowed():
            offered["int16 Winograd"] = Int16Winograd
    return {name: algorithm for name, algorithm in offered.items() if algorithm.fits(s)}


def _coarse_gemms(s: ConvShape) -> dict[str, Transposable]:
    if not CoarseGemm.fits(s):
        return {}
    if s.bf16:
        return {"GEMM": CoarseGemm(gemm.multiply)}
    return {name: CoarseGemm(each) for name, each in gemm.coarse().items()}


def _key(kind: str, s: ConvShape) -> str:
    """Layers of about the same size share a key, so that a deep network has few to time."""
    y, x = s.y, s.x
    dilated = " dilated" if max(y.dilation, x.dilation) > 1 else ""
    window = f"{y.taps}x{x.taps} by {y.stride}x{x.stride}{dilated}"
    inputs, out = (size_class(each, 8, 32, 64) for each in (s.in_channels, s.out_channels))
    pixels = size_class(s.images * y.out_size * x.out_size, 1 << 8, 1 << 12)
    return f"{kind} {window} from {inputs} to {out} on {pixels} pixels of {_dtype(s)}"


def _dtype(s: ConvShape) -> torch.dtype:
    return torch.bfloat16 if s.bf16 else torch.float32


def _has_nhwc_strides(x: Tensor) -> bool:
    """Where a size is 1, only its stride tells PyTorch which layout to give a result."""
    _, channels, height, width = x.shape
    return x.stride() == (height * width * channels, 1, width * channels, channels)


def _with_nhwc_strides(x: Tensor) -> Tensor:
    if _has_nhwc_strides(x):
        return x
    pixels = x.permute(0, 2, 3, 1)
    return pixels.reshape(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _in_nhwc(
    function: Callable[..., Tensor], margins: Margins, x: Tensor, *weights: Tensor | None
) -> Tensor:
    x = _with_nhwc_strides(x)
    y = function(F.pad(x, margins) if any(margins) else x, *weights)
    return _with_nhwc_strides(y.contiguous(memory_format=torch.channels_last))


def _onednn_in_bf16(
    s: ConvShape, plain: Callable[..., Tensor], margins: Margins
) -> dict[str, Implementation]:
    if s.bf16 or arithmetic.BF16 not in arithmetic.allowed():
        return {}
    coarse = functools.partial(arithmetic.in_bf16, plain)
    return {"bf16 oneDNN": functools.partial(_in_nhwc, coarse, margins)}


def _convolve(
    function: type[torch.autograd.Function],
    algorithm: Algorithm,
    s: ConvShape,
    stand_in: Implementation | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """`stand_in` takes a weight that is not finite: we multiply the padding, which oneDNN skips."""
    if stand_in is not None and not math.isfinite(weight.detach().sum()):
        return stand_in(x, weight, bias)
    return function.apply(algorithm, s, x.bfloat16() if s.bf16 else x, weight, bias)


class Convolution(torch.autograd.Function):
    """The result has the dtype of `x`, also where the weights are float32."""

    @staticmethod
    def forward(
        ctx: Any, algorithm: Algorithm, s: ConvShape, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.algorithm, ctx.shape = algorithm, s
        return algorithm.forward(x, weight, layouts.as_floats(bias), s)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), s, wanted = ctx.saved_tensors, ctx.shape, ctx.needs_input_grad[2:]
        if not layouts.can_take(grad):
            return None, None, *plain_backward(x, weight, grad, wanted, s)
        grad = layouts.as_image(grad)
        grad_x = grad_weight = None
        if wanted[0] or wanted[1]:
            x = layouts.as_image(x)
            grad_x, grad_weight = ctx.algorithm.backward(x, weight, grad, wanted[:2], s)
        if grad_weight is not None and not weight.is_contiguous():
            grad_weight = layouts.as_image(grad_weight)
        return None, None, grad_x, grad_weight, gemm.bias_gradient(grad) if wanted[2] else None


class TransposedConvolution(torch.autograd.Function):
    """`s` is the shape of the convolution that maps the result to `x`."""

    @staticmethod
    def forward(
        ctx: Any, algorithm: Transposable, s: ConvShape, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.algorithm, ctx.shape = algorithm, s
        return algorithm.transposed(x, weight, layouts.as_floats(bias), s)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), s, wanted = ctx.saved_tensors, ctx.shape, ctx.needs_input_grad[2:]
        if not layouts.can_take(grad):
            y, across = s.y, s.x
            steps = [y.stride, across.stride], [y.padding, across.padding]
            extra = [side.padding - side.overhang for side in (y, across)]
            options = [s.in_channels], *steps, [y.dilation, across.dilation], True, extra, 1, wanted
            grads = torch.ops.aten.convolution_backward(grad, x, weight.to(x.dtype), *options)
            return None, None, *grads
        grad, algorithm = layouts.as_image(grad), ctx.algorithm
        grad_x = algorithm.forward(grad, weight, None, s) if wanted[0] else None
        _, grad_weight = algorithm.backward(
            grad, weight, layouts.as_image(x), (False, wanted[1]), s
        )
        return None, None, grad_x, grad_weight, gemm.bias_gradient(grad) if wanted[2] else None


def _conv2d_candidates(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Candidates | None:
    """Only the calls to which PyTorch's own result is sure to be NHWC too."""
    s = _shape(input, weight, bias, stride, padding, dilation, groups, _NO_MARGINS)
    if s is None or not _has_nhwc_strides(input) or min(s.y.size, s.x.size) == 1:
        return None
    is_one_pixel = s.y.out_size == s.x.out_size == 1  # its strides differ among the backends
    return None if is_one_pixel else _offer(s, (input, weight, bias), groups, _NO_MARGINS)


OPERATORS = [
    Operator(
        "convolution",
        F.conv2d,
        _conv2d_candidates,
        "large convolutions run in the fastest of oneDNN and our own algorithms",
    ),
]
