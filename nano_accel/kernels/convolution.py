"""Ways to compute `conv2d` on NHWC images."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.kernels import depthwise, native, stem, unfolding, winograd
from nano_accel.kernels.offer import Offer, Way, product_dtype, square
from nano_accel.kernels.windows import Convolution, Method, Windows
from nano_accel.tuning import magnitude

# Below this, a call's fixed costs outweigh any kernel. A product in a thin filter costs as
# much as it would among 16 channels.
_FEWEST_PRODUCTS = 1 << 24


def offer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Offer | None:
    dtype = product_dtype(input, weight, bias)
    if dtype is None or weight.dim() != 4 or not _is_nhwc(input):
        return None
    size, step = square(weight.shape[2:]), square(stride)
    margin = {"valid": 0}.get(padding) if isinstance(padding, str) else square(padding)
    if padding == "same" and step == 1 and size and size % 2:
        margin = size // 2
    if not (size and step) or margin is None or square(dilation) != 1:
        return None
    w = Windows.of(input, weight, step, margin)
    cost = w.images * w.rows * w.columns * w.out * size**2 * max(weight.shape[1], native.CHANNELS)
    if (
        min(w.rows, w.columns) < 1
        or w.rows == w.columns == 1  # the strides of that result differ among PyTorch's backends
        or cost < _FEWEST_PRODUCTS
        or w.out % native.CHANNELS
        or weight.shape[1] * groups != w.inputs
        or (bias is not None and bias.shape != (w.out,))
    ):
        return None
    ways: dict[str, Way] = {
        "PyTorch": functools.partial(F.conv2d, stride=step, padding=margin, groups=groups)
    }
    methods = _methods(w, groups)
    for name, method in methods.items():
        ways[name] = functools.partial(_run, method, (step, margin), dtype)
    kind = f"conv {size}x{size} by {step}{' depthwise' * (groups > 1)}"
    sides = "x".join(str(magnitude(side)) for side in (w.images, w.height, w.width))
    question = f"{kind} {w.inputs} to {w.out} on {sides} {dtype}"
    return Offer(question, (input, weight, bias), ways, methods, lowers=True) if methods else None


def _is_nhwc(x: Tensor) -> bool:
    if x.dim() != 4 or x.shape[1] > stem.MOST_CHANNELS:
        return native.is_image(x)
    # With one channel, only the strides tell which layout PyTorch would give the result.
    is_dense = x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and x.stride()[1::2] == (1, x.shape[1]) and min(x.shape[2:]) > 1


def _methods(w: Windows, groups: int) -> dict[str, Method]:
    if groups > 1:
        return {"depthwise": depthwise} if groups == w.inputs == w.out else {}
    if w.inputs <= stem.MOST_CHANNELS:
        return {"stem": stem}
    found: dict[str, Method] = {"winograd": winograd} if winograd.fits(w) else {}
    return found | ({"unfolding": unfolding} if unfolding.fits(w) else {})


def _run(method: Method, steps: Any, dtype: torch.dtype, x: Tensor, *weights: Any) -> Tensor:
    return Convolution.apply(method, steps, x.to(dtype), *weights)
