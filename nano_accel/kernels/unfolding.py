"""Convolutions of any size and stride, as our own matrix products. unfolding.c has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.kernels import matmul, native, windows
from nano_accel.kernels.windows import Windows

# Windows unfolded at once: enough to pay for copying the filters, and few enough to stay in cache.
_CHUNK = 240
# Each thread sums the filters' gradient, and an image's, by itself.
_MOST_FLOATS = 1 << 25


def fits(w: Windows) -> bool:
    own = max(w.size**2 * w.out, w.height * w.width) * w.inputs
    return own * torch.get_num_threads() <= _MOST_FLOATS


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    filters = native.as_image(weight), native.is_bf16(weight)
    native.call("unfolding", "convolve", x, *filters, bias, y, *w, *_room(w, _CHUNK * w.out))


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = grad_weight = None
    if wanted[0]:
        grad_x, group = native.new_image(x, *x.shape), max(_CHUNK // (w.rows * w.columns), 1)
        filters = native.as_image(weight), native.is_bf16(weight)
        room = _room(w, group * w.height * w.width * w.inputs)
        native.call("unfolding", "scatter", grad, *filters, grad_x, group, *w, *room)
    if wanted[1]:
        sums = native.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out)
        native.call("unfolding", "correlate", x, grad, sums, *w, *_room(w, 0))
        grad_weight = windows.from_taps(sums)
    return grad_x, grad_weight


def _room(w: Windows, sums: int) -> tuple[int, Tensor, int]:
    room = matmul.SCRATCH_FLOATS + _CHUNK * w.size**2 * w.inputs + sums
    return _CHUNK, native.floats(torch.get_num_threads(), room), room
