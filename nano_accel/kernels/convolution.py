"""Ways to compute `conv2d` on NHWC images."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nano_accel.kernels import native, winograd
from nano_accel.kernels.offer import Offer, pair, product_dtype
from nano_accel.tuning import magnitude

# Below this, a call's fixed costs outweigh any kernel.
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
    if dtype is None or not native.is_image(input) or weight.dim() != 4:
        return None
    count, channels, height, width = input.shape
    margins = pair({"same": 1, "valid": 0}.get(padding) if isinstance(padding, str) else padding)
    if not (
        count * height * width * weight.numel() >= _FEWEST_PRODUCTS
        and min(height, width) >= 4
        and pair(stride) == pair(dilation) == (1, 1)
        and margins in ((0, 0), (1, 1), (2, 2))
        and (groups, weight.shape[1]) == (1, channels)
        and (bias is None or bias.shape == weight.shape[:1])
        and winograd.fits(weight)
    ):
        return None

    def usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, padding=margins)

    def transformed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return winograd.Convolution.apply(x.to(dtype), weight, bias, margins[0])

    size = f"{magnitude(count)}x{magnitude(height)}x{magnitude(width)}"
    question = f"conv 3x3 {channels} to {len(weight)} on {size} {dtype}"
    ways = {"PyTorch": usual, "Winograd": transformed}
    return Offer(question, (input, weight, bias), ways, "winograd")
