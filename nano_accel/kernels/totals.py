"""The gradient of a bias, inside our own linear layers and convolutions."""

from __future__ import annotations

from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native

# Below this, PyTorch's sum is as fast.
_FEWEST_VALUES = 1 << 17


def by_channel(grad: Tensor) -> Tensor:
    """The sums of a contiguous matrix's columns, or of an NHWC image's channels."""
    width = grad.shape[1]
    is_worth = grad.numel() >= _FEWEST_VALUES and width % native.CHANNELS == 0
    if not (is_worth and native.can_take(grad) and native_library.loaded()):
        return grad.movedim(1, -1).reshape(-1, width).sum(0)
    totals = native.floats(width)
    native_library.call(
        "bias_gradient", grad, totals, grad.numel() // width, width, native.is_bf16(grad)
    )
    return totals
