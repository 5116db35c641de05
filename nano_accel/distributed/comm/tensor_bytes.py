"""A tensor's memory as bytes, which make a cheaper barrier payload than a pickled tensor."""

from __future__ import annotations

import ctypes

from torch import Tensor


def as_bytes(tensor: Tensor) -> bytes:
    """Of a contiguous tensor."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.numel() else b""
