"""Dropout, with the Bernoulli mask from ATen's MT19937 stream, bit-exact."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Operator, are_plain
from nano_accel.system import native_library, torch_private

_FEWEST_VALUES = 1 << 14
_STATE_BYTES = 5056
_drawing = threading.Lock()


def candidates(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Candidates | None:
    if inplace or not (training and _fits(input, p)):
        return None
    # Not timed against PyTorch's: that would use the RNG.
    return Candidates("", (input, p), {"ours": dropped}, {"ours"})


def dropped(x: Tensor, p: float) -> Tensor:
    if not _fits(x, p):
        return torch.dropout(x, p, True)
    return x * bernoulli_(torch.empty_like(x), 1 - p).div_(1 - p)


def bernoulli_(dense: Tensor, p: float) -> Tensor:
    """`dense.bernoulli_(p)`, for a new tensor whose dimensions may be in any order."""
    flat = dense.as_strided([dense.numel()], [1])
    if not _fits(flat, p):
        return dense.bernoulli_(p)
    flat.copy_(_mask(flat.shape, p, torch.default_generator))
    return dense


def can_draw(p: float) -> bool:
    return type(p) is float and 0 < p < 1 and _agrees_with_pytorch()


def kept(shape: Sequence[int], strides: Sequence[int], p: float) -> Tensor:
    """The mask of dropout on a dense tensor that lies so, as bytes."""
    if not can_draw(p):
        return torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu").bernoulli_(
            1 - p
        )
    return _mask((math.prod(shape),), 1 - p, torch.default_generator).as_strided(shape, strides)


def scale_for(p: float) -> float:
    """Rounded as PyTorch's is."""
    return torch.ones((), dtype=torch.float32, device="cpu").div_(1 - p).item()


def _fits(x: Tensor, p: float) -> bool:
    if x.numel() < _FEWEST_VALUES or type(p) is not float or not 0 < p < 1:
        return False
    # A dispatch mode that follows RNG calls would not see ours.
    is_seen = torch_private.in_dispatch_mode()
    return are_plain(x) and not is_seen and _agrees_with_pytorch()


def _mask(shape: Sequence[int], p: float, generator: torch.Generator) -> Tensor:
    mask = torch.empty(shape, dtype=torch.uint8, device="cpu")
    draw(mask.data_ptr(), mask.numel(), p, generator)
    return mask


def draw(address: int, count: int, p: float, generator: torch.Generator) -> None:
    """So many bytes, each of which is 1 with that probability."""
    with _drawing:  # or two threads would draw the same
        state = generator.get_state()
        native_library.call("bernoulli", state, address, count, math.ceil(p * 2**53))
        generator.set_state(state)


@functools.cache
def _agrees_with_pytorch() -> bool:
    """Its method is no promise, and some builds have another."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    if len(ours.get_state()) != _STATE_BYTES or not native_library.loaded():
        return False
    for dtype in layouts.DTYPES:
        expected = torch.empty(1001, dtype=dtype, device="cpu").bernoulli_(0.7, generator=theirs)
        if not torch.equal(_mask(expected.shape, 0.7, ours).to(dtype), expected):
            return False
    return torch.equal(ours.get_state(), theirs.get_state())


OPERATORS = [
    Operator(
        "dropout",
        F.dropout,
        candidates,
        "large dropout masks are drawn by our own kernel, and are the same",
    ),
]
