"""Convolutions of images with a few channels, always in float32. stem.c has the method."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from nano_accel.kernels import native, windows
from nano_accel.kernels.windows import Windows

MOST_CHANNELS = 4
_RUN, _TAPS = 8, 9


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    native.call("stem", "convolve", x, windows.by_tap(weight), bias, y, *w, *_frames(w))


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = (
        windows.plain_backward(x, weight, grad, (True, False, False), w)[0] if wanted[0] else None
    )
    sums = native.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out).zero_()
    native.call("stem", "correlate", x, grad, sums, *w, *_frames(w))
    return grad_x, windows.from_taps(sums)


def _frames(w: Windows) -> tuple[Tensor, Tensor, int, int]:
    line = (w.width + 2 * w.padding + _RUN * w.stride) * w.inputs + native.CHANNELS
    room = (w.height + 2 * w.padding) * line
    frames = native.floats(torch.get_num_threads(), room).zero_()
    return _offsets(w.size, w.inputs, line), frames, line, room


@functools.lru_cache(maxsize=64)
def _offsets(size: int, inputs: int, line: int) -> Tensor:
    taps = [i * line + j for i in range(size) for j in range(size * inputs)]
    return torch.tensor(taps + [0] * _TAPS, device="cpu")
