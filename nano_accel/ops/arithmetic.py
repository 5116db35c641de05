"""The coarse arithmetics in which an operator may multiply float32 tensors. See docs/precision.md.

An implementation in one of them has a name that begins with the arithmetic's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.hooks import seats
from nano_accel.ops.candidates import Candidates
from nano_accel.system import cpus, native_library

INT16, BF16 = "int16", "bf16"
# The others take as many instructions for a product of integers as for one of floats, or more.
_FAST_IN_INT16 = "avx2", "avx_vnni", "avx512_vnni", "avx512_bf16"


class _Local(threading.local):
    is_lowered = False


_local = _Local()


def allowed() -> tuple[str, ...]:
    """Those that this thread's next product may use."""
    if _local.is_lowered:
        return fast_here()
    hooks = seats.local.seat.hooks
    return () if hooks is None else hooks.arithmetics


def lowered(step: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs a step of the graph that stands for a product in bf16, so any arithmetic will do."""
    try:
        _local.is_lowered = True
        return step(*arguments)
    finally:
        _local.is_lowered = False


def is_lowered() -> bool:
    return _local.is_lowered


def run_fastest(operator: str, candidates: Candidates) -> Any:
    """For a fused kernel, which has no other way to the tuner. None if the call has no kernels."""
    hooks = seats.local.seat.hooks
    way = hooks and hooks.calls.fastest(operator, candidates)
    return way and way(*candidates.operands)


def fast_here() -> tuple[str, ...]:
    """Those that this CPU may multiply faster than float32."""
    library = native_library.loaded()
    has_int16 = library is not None and library.variant in _FAST_IN_INT16
    return (INT16,) * has_int16 + (BF16,) * cpus.has_native(torch.bfloat16)


def of(implementation: str) -> str | None:
    """None if it multiplies in its operands' own dtype."""
    return next((each for each in (INT16, BF16) if implementation.startswith(each)), None)


def in_bf16(function: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
    """Calls one of PyTorch's kernels on bf16 copies of the float32 operands."""
    copies = (x.bfloat16() if x is not None and x.is_floating_point() else x for x in operands)
    return function(*copies).float()
