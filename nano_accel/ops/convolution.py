"""`conv2d` on NHWC images. csrc/conv has the algorithms."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import gemm, layouts
from nano_accel.ops.candidates import (
    Candidates,
    Implementation,
    Operator,
    gemm_dtype,
    needs_convolution,
    square,
)
from nano_accel.system import native_library

# Below this, a call's fixed costs outweigh any kernel. A MAC in a thin filter costs as
# much as it would among 16 channels.
_FEWEST_MACS = 1 << 24
_MOST_DIRECT_CHANNELS = 4
# Of the sums that each thread keeps by itself: a weight gradient, and for im2col an image's.
_MOST_FLOATS = 1 << 25


def candidates(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Candidates | None:
    dtype = gemm_dtype(input, weight, bias)
    if dtype is None or weight.dim() != 4 or not _is_nhwc(input):
        return None
    size, step = square(weight.shape[2:]), square(stride)
    margin = {"valid": 0}.get(padding) if isinstance(padding, str) else square(padding)
    if padding == "same" and step == 1 and size and size % 2:
        margin = size // 2
    if not (size and step) or margin is None or square(dilation) != 1:
        return None
    w = ConvShape.of(input, weight, step, margin)
    cost = w.images * w.rows * w.columns * w.out * size**2 * max(weight.shape[1], layouts.CHANNELS)
    if (
        min(w.rows, w.columns) < 1
        or w.rows == w.columns == 1  # the strides of that result differ among PyTorch's backends
        or cost < _FEWEST_MACS
        or w.out % layouts.CHANNELS
        or weight.shape[1] * groups != w.inputs
        or (bias is not None and bias.shape != (w.out,))
    ):
        return None
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(F.conv2d, stride=step, padding=margin, groups=groups)
    }
    algorithms = _algorithms(w, groups)
    for name, algorithm in algorithms.items():
        implementations[name] = functools.partial(_run, algorithm, (step, margin), dtype)
    kind = f"conv {size}x{size} by {step}{' depthwise' * (groups > 1)}"
    sides = "x".join(str(magnitude(side)) for side in (w.images, w.height, w.width))
    key = f"{kind} {w.inputs} to {w.out} on {sides} {dtype}"
    return (
        Candidates(key, (input, weight, bias), implementations, algorithms, lowers=True)
        if algorithms
        else None
    )


def _is_nhwc(x: Tensor) -> bool:
    if x.dim() != 4 or x.shape[1] > _MOST_DIRECT_CHANNELS:
        return layouts.is_image(x)
    # With one channel, only the strides tell which layout PyTorch would give the result.
    is_dense = x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and x.stride()[1::2] == (1, x.shape[1]) and min(x.shape[2:]) > 1


def _algorithms(w: ConvShape, groups: int) -> dict[str, Algorithm]:
    if groups > 1:
        return {"depthwise": Depthwise} if groups == w.inputs == w.out else {}
    if w.inputs <= _MOST_DIRECT_CHANNELS:
        return {"direct": Direct}
    found: dict[str, Algorithm] = {"Winograd": Winograd} if Winograd.fits(w) else {}
    return found | ({"im2col": Im2col} if Im2col.fits(w) else {})


def _run(algorithm: Algorithm, steps: Any, dtype: torch.dtype, x: Tensor, *weights: Any) -> Tensor:
    return Convolution.apply(algorithm, steps, x.to(dtype), *weights)


class ConvShape(NamedTuple):
    """As in csrc/api/conv.h. `rows` and `columns` are the output's."""

    images: int
    height: int
    width: int
    inputs: int
    out: int
    rows: int
    columns: int
    size: int
    stride: int
    padding: int
    bf16: bool

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, stride: int, padding: int) -> ConvShape:
        (images, inputs, height, width), (out, _, size, _) = x.shape, weight.shape
        rows, columns = ((side + 2 * padding - size) // stride + 1 for side in (height, width))
        sides = images, height, width, inputs, out, rows, columns
        return cls(*sides, size, stride, padding, layouts.is_bf16(x))


class Algorithm(Protocol):
    """`backward` gives the gradients of `x` and `weight`, at least those `wanted`."""

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: ConvShape
    ) -> None: ...

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: ConvShape
    ) -> tuple[Tensor | None, Tensor | None]: ...


def by_tap(weight: Tensor) -> Tensor:
    """The filters as [size][size][in][out]."""
    return weight.float().permute(2, 3, 1, 0).contiguous()


def from_taps(sums: Tensor) -> Tensor:
    """The weight's gradient, from each thread's part of it `by_tap`."""
    return sums.sum(0).permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format)


def plain_backward(x: Tensor, weight: Tensor, grad: Tensor, wanted: Any, w: ConvShape) -> Any:
    groups = w.inputs // weight.shape[1]
    shape = [w.out], [w.stride] * 2, [w.padding] * 2, [1, 1], False, [0, 0], groups
    return torch.ops.aten.convolution_backward(grad, x, weight.to(x.dtype), *shape, wanted)


class Winograd:
    """F(4x4, 3x3), in float32: a quarter of the multiplications. Where it gives up, oneDNN runs."""

    @staticmethod
    def fits(w: ConvShape) -> bool:
        roomy = 36 * w.out * w.inputs * torch.get_num_threads() <= _MOST_FLOATS
        return (
            (w.size, w.stride) == (3, 1)
            and w.padding <= 2
            and min(w.height, w.width) >= 4
            and roomy
        )

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: ConvShape) -> None:
        taps = weight.float().contiguous()
        if not native_library.call("winograd_forward", x, taps, bias, y, w):
            y.copy_(F.conv2d(x.float(), taps, bias, padding=w.padding))

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: ConvShape
    ) -> tuple[Tensor | None, Tensor | None]:
        taps = weight.float().contiguous()
        grad_x = layouts.new_image(x, *x.shape) if wanted[0] else None
        grad_weight = layouts.floats(*weight.shape) if wanted[1] else None
        if native_library.call("winograd_backward", x, taps, grad, grad_x, grad_weight, w):
            return grad_x, grad_weight
        return plain_backward(x, weight, grad, (*wanted, False), w)[:2]


class Im2col:
    """Any size and stride, as our own GEMMs."""

    @staticmethod
    def fits(w: ConvShape) -> bool:
        own = max(w.size**2 * w.out, w.height * w.width) * w.inputs
        return own * torch.get_num_threads() <= _MOST_FLOATS

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: ConvShape) -> None:
        filters = layouts.as_image(weight), layouts.is_bf16(weight)
        native_library.call("im2col_forward", x, *filters, bias, y, w)

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: ConvShape
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_x = grad_weight = None
        if wanted[0]:
            grad_x = layouts.new_image(x, *x.shape)
            filters = layouts.as_image(weight), layouts.is_bf16(weight)
            native_library.call("im2col_backward_input", grad, *filters, grad_x, w)
        if wanted[1]:
            sums = layouts.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out)
            native_library.call("im2col_backward_weight", x, grad, sums, w)
            grad_weight = from_taps(sums)
        return grad_x, grad_weight


class Direct:
    """For images with a few channels, as a first layer has. In float32."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: ConvShape) -> None:
        native_library.call("direct_forward", x, by_tap(weight), bias, y, w)

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: ConvShape
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_x = plain_backward(x, weight, grad, (True, False, False), w)[0] if wanted[0] else None
        sums = layouts.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out)
        native_library.call("direct_backward_weight", x, grad, sums, w)
        return grad_x, from_taps(sums)


class Depthwise:
    """Each channel has a filter of its own. In float32."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: ConvShape) -> None:
        native_library.call("depthwise_forward", x, by_tap(weight), bias, y, w)

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: ConvShape
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_x = layouts.new_image(x, *x.shape)
        sums = layouts.floats(torch.get_num_threads(), w.size, w.size, 1, w.inputs)
        native_library.call("depthwise_backward", x, by_tap(weight), grad, grad_x, sums, w)
        return grad_x, from_taps(sums)


class Convolution(torch.autograd.Function):
    """The result has the dtype of `x`, also where the weights are float32."""

    @staticmethod
    def forward(
        ctx: Any, algorithm: Algorithm, steps: tuple[int, int], x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.algorithm, ctx.shape = algorithm, (w := ConvShape.of(x, weight, *steps))
        y = layouts.new_image(x, w.images, w.out, w.rows, w.columns)
        algorithm.forward(x, weight, layouts.as_floats(bias), y, w)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), w, wanted = ctx.saved_tensors, ctx.shape, ctx.needs_input_grad[2:]
        if not layouts.can_take(grad):
            return None, None, *plain_backward(x, weight, grad, wanted, w)
        grad = layouts.as_image(grad)
        grad_x, grad_weight = ctx.algorithm.backward(
            layouts.as_image(x), weight, grad, wanted[:2], w
        )
        if grad_weight is not None and not weight.is_contiguous():
            grad_weight = layouts.as_image(grad_weight)
        grad_bias = gemm.bias_gradient(grad) if wanted[2] else None
        return None, None, grad_x, grad_weight, grad_bias


OPERATORS = [
    Operator(
        "convolution",
        F.conv2d,
        candidates,
        "large convolutions run in the fastest of oneDNN and our own algorithms",
        skip_reason=needs_convolution,
    ),
]
