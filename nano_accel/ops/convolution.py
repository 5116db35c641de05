"""`conv2d` and `conv_transpose2d` on NHWC images: which algorithms to offer, and autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import size_class
from nano_accel.ir.strides import Sizes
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
from nano_accel.system import autograd

# Below this, a call's fixed costs outweigh its arithmetic.
_FEWEST_MACS = 1 << 22
# Below this, ours runs without being timed against oneDNN, whose fixed costs are twice as high.
_FEWEST_TIMED_MACS = 1 << 26
# Of the result. Timing more of a batch would show nothing new.
_TIMED_PIXELS = 1 << 14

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
    return s and _offer(s, (input, weight, bias), margins)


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
    strides, gaps = by_side(stride, 1), by_side(dilation, 1)
    if dtype is None or not (_are_images(input, weight) and strides and gaps):
        return None
    (images, inputs, height, width), (out, per_group, *taps) = input.shape, weight.shape
    zeros = zeros_by_side(padding, taps, strides, gaps)
    if zeros is None or min(margins) < 0 or type(groups) is not int or per_group * groups != inputs:
        return None
    left, right, top, bottom = margins
    y = Side.of(height, taps[0], strides[0], gaps[0], zeros[0] + top, zeros[0] + bottom)
    x = Side.of(width, taps[1], strides[1], gaps[1], zeros[1] + left, zeros[1] + right)
    if (
        out % groups
        or min(y.out_size, x.out_size) < 1
        or (bias is not None and bias.shape != (out,))
    ):
        return None
    return ConvShape(images, inputs, out, y, x, dtype is torch.bfloat16, groups)


def _offer(s: ConvShape, operands: tuple[Any, ...], margins: Margins) -> Candidates | None:
    cost, threads = _cost(s), torch.get_num_threads()
    is_small = cost < _FEWEST_MACS
    is_timed = not is_small and (s.bf16 or cost >= _FEWEST_TIMED_MACS)
    context = margins, is_small, is_timed, arithmetic.allowed(), threads
    if (found := _offered(s, *context)) is None:
        return None

    def on_a_few_images() -> Any:
        count = min(max(_TIMED_PIXELS // (s.y.out_size * s.x.out_size), threads), s.images)
        few = _offered(s._replace(images=count), *context)
        return few and few._replace(operands=(operands[0][:count], *operands[1:]))

    return found._replace(operands=operands, timed=on_a_few_images)


@functools.lru_cache(maxsize=4096)
def _offered(
    s: ConvShape, margins: Margins, is_small: bool, is_timed: bool, *context: object
) -> Candidates | None:
    """Without operands. `context` is what else decides which algorithms fit."""
    algorithms = _general(s) if is_small else algorithms_for(s)
    if not algorithms:
        return None
    plain = functools.partial(
        F.conv2d,
        stride=(s.y.stride, s.x.stride),
        padding=(s.y.padding - margins[2], s.x.padding - margins[0]),
        dilation=(s.y.dilation, s.x.dilation),
        groups=s.groups,
    )
    implementations = implementations_of(Convolution, algorithms, s, plain, margins)
    if is_small:
        implementations = {name: implementations[name] for name in algorithms}
    elif not is_timed:
        del implementations["PyTorch"]
    kind = "depthwise conv" if "depthwise" in algorithms else "conv"
    if s.groups > 1 and "direct" in algorithms:
        kind = f"conv in groups of {size_class(s.out_channels // s.groups, 4, 8, 16, 32)},"
    key = key_of(kind, s) + " with margins" * any(margins)
    return Candidates(key, (), implementations, algorithms, lowers=True)


def implementations_of(
    function: type[autograd.Function],
    algorithms: Mapping[str, Any],
    s: Any,
    plain: functools.partial[Tensor],
    margins: Margins = _NO_MARGINS,
) -> dict[str, Implementation]:
    """PyTorch's, ours, and where that is allowed, oneDNN's in bf16."""
    theirs = functools.partial(_in_nhwc, plain, margins)
    found: dict[str, Implementation] = {"PyTorch": theirs}
    is_transposed = function is TransposedConvolution
    adds_zeros = is_transposed or any(side.padding > 0 or side.overhang > 0 for side in s.sides)
    for name, algorithm in algorithms.items():
        gives_up = algorithm in (Winograd, Int16Winograd)  # on a weight that is not finite
        stand_in = theirs if adds_zeros and not gives_up else None
        found[name] = functools.partial(_convolve, function, algorithm, s, stand_in)
    if s.groups == 1 and not s.bf16 and arithmetic.BF16 in arithmetic.allowed():
        coarse = functools.partial(arithmetic.in_bf16, plain)
        found["bf16 oneDNN"] = functools.partial(_in_nhwc, coarse, margins)
    return found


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
    strides, gaps = by_side(stride, 1), by_side(dilation, 1)
    zeros, extra = by_side(padding, 0), by_side(output_padding, 0)
    if dtype is None or not (_are_images(input, weight) and strides and gaps and zeros and extra):
        return None
    (images, inputs, *sizes), (filters, out, *taps) = input.shape, weight.shape
    y, x = map(Side.transposed, sizes, taps, strides, gaps, zeros, extra)
    s = ConvShape(images, out, inputs, y, x, dtype is torch.bfloat16)
    if (
        (groups, filters) != (1, inputs)
        or extra[0] >= strides[0]
        or extra[1] >= strides[1]
        or not (_is_worth(s) and Direct.fits(s))
        or (bias is not None and bias.shape != (out,))
    ):
        return None
    plain = functools.partial(
        F.conv_transpose2d, stride=strides, padding=zeros, output_padding=extra, dilation=gaps
    )
    algorithms = algorithms_for(s, is_transposed=True)
    implementations = implementations_of(TransposedConvolution, algorithms, s, plain)
    key = key_of("transposed conv", s)
    return Candidates(key, (input, weight, bias), implementations, algorithms, lowers=True)


def by_side(value: Any, least: int, rank: int = 2) -> Any:
    """A size for each side of an image, however it was given. None if PyTorch is to judge it."""
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(sizes) not in (1, rank) or {*map(type, sizes)} != {int}:
        return None
    return sizes * (rank // len(sizes)) if min(sizes) >= least else None


def is_safe_in_nhwc(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> bool:
    """Where it is not, oneDNN gives wrong values or writes past its memory, but is right in NCHW.

    It takes a transposed convolution's arguments too. Those that PyTorch will refuse are unsafe.
    """
    rank = max(weight.dim() - 2, 2)
    strides, gaps = by_side(stride, 1, rank), by_side(dilation, 0, rank)
    zeros = (0,) if isinstance(padding, str) else by_side(padding, 0, rank)
    if not (strides and gaps and zeros) or weight.dim() < 3 or input.dim() < 2:
        return False
    taps, width = weight.shape[2:], input.shape[-1]
    if taps.numel() == 1 and max(strides) > 1 and min(weight.shape[:2]) < layouts.CHANNELS:
        return False  # its issue 6035
    if width == 1 and zeros[-1] >= taps[-1]:
        return False  # its issue 5942
    windows = Side.of(width, taps[-1], strides[-1], gaps[-1], zeros[-1], zeros[-1]).out_size
    is_one_column = width == 1 or (windows == 1 and input.shape[1] == 1)
    return not (is_one_column and strides[-1] > 1 and weight.shape[1] == 1)


def is_dense_nhwc(x: Tensor) -> bool:
    return x.dim() == 4 and x.numel() > 0 and x.is_contiguous(memory_format=torch.channels_last)


def _are_images(input: Tensor, weight: Tensor) -> bool:
    return is_dense_nhwc(input) and weight.dim() == 4 and weight.numel() > 0


def zeros_by_side(padding: Any, taps: Sequence[int], strides: Sizes, gaps: Sizes) -> Sizes | None:
    """The padding at both ends of each side, given as numbers or by its name."""
    if not isinstance(padding, str):
        return by_side(padding, 0, len(taps))
    if padding == "valid":
        return (0,) * len(taps)
    both = [gap * (n - 1) for n, gap in zip(taps, gaps, strict=True)]
    # Of an uneven "same" PyTorch warns, and it saves a padded copy.
    is_even = padding == "same" and {*strides} == {1} and not any(each % 2 for each in both)
    return tuple(each // 2 for each in both) if is_even else None


def _cost(s: ConvShape) -> int:
    """A MAC in a thin filter costs as much as it would among 16 channels."""
    windows = s.images * s.y.out_size * s.x.out_size
    return windows * s.taps * max(s.out_channels, 16) * max(s.in_channels // s.groups, 16)


def _is_worth(s: ConvShape) -> bool:
    return min(s.y.size, s.x.size) > 0 and _cost(s) >= _FEWEST_MACS


def _general(s: ConvShape) -> dict[str, Algorithm]:
    """The one that takes any window."""
    if 1 < s.groups == s.in_channels == s.out_channels:
        return {"depthwise": Depthwise} if Depthwise.fits(s) else {}
    return {"direct": Direct} if Direct.fits(s) else {}


def algorithms_for(s: ConvShape, is_transposed: bool = False) -> dict[str, Algorithm]:
    offered: dict[str, Algorithm]
    if s.groups > 1:
        return _general(s)
    if is_transposed:
        offered = {"direct": Direct, **_coarse_gemms(s)}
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


def key_of(kind: str, s: ConvShape) -> str:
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
    return x.stride() == layouts.nhwc_strides(x.shape)


def _with_nhwc_strides(x: Tensor) -> Tensor:
    if _has_nhwc_strides(x):
        return x
    pixels = x.movedim(1, -1)
    return pixels.reshape(-1).view(pixels.shape).movedim(-1, 1)


def _in_nhwc(
    function: Callable[..., Tensor], margins: Margins, x: Tensor, *weights: Tensor | None
) -> Tensor:
    x = _with_nhwc_strides(x)
    y = function(F.pad(x, margins) if any(margins) else x, *weights)
    return _with_nhwc_strides(layouts.as_image(y))


def _convolve(
    function: type[autograd.Function],
    algorithm: Algorithm,
    s: ConvShape,
    stand_in: Implementation | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """`stand_in` takes a weight that is not finite: we multiply the padding, which oneDNN skips."""
    if stand_in is not None and not layouts.is_finite(weight):
        return stand_in(x, weight, bias)
    return function.apply(algorithm, s, x.bfloat16() if s.bf16 else x, weight, bias)


class Convolution(autograd.Function):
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


class TransposedConvolution(autograd.Function):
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
            _, _, _, strides, gaps, zeros = zip(*s.sides, strict=True)
            extra = [side.padding - side.overhang for side in s.sides]
            options = [s.in_channels], strides, zeros, gaps, True, extra, 1, wanted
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
    if s is None or not (_is_worth(s) and _has_nhwc_strides(input)) or min(s.y.size, s.x.size) == 1:
        return None
    is_one_pixel = s.y.out_size == s.x.out_size == 1  # its strides differ among the backends
    return None if is_one_pixel else _offer(s, (input, weight, bias), _NO_MARGINS)


OPERATORS = [
    Operator(
        "convolution",
        F.conv2d,
        _conv2d_candidates,
        "large convolutions run in the fastest of oneDNN and our own algorithms",
    ),
]
