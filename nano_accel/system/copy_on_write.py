"""Copies of tensors that cost nothing until one side is written to, however that is done."""

from __future__ import annotations

import contextlib

from torch import Tensor

from nano_accel.system import torch_private

_SMALLEST_BYTES = 16 << 10


def copy_of(tensor: Tensor) -> Tensor:
    """It is differentiable, as `clone` is."""
    if can_share(tensor):
        with contextlib.suppress(RuntimeError):  # its memory is not from the usual allocator
            return torch_private.lazy_clone(tensor)
    return tensor.clone()


def can_share(tensor: Tensor) -> bool:
    return tensor.nbytes >= _SMALLEST_BYTES and not has_outside_writers(tensor)


def has_outside_writers(tensor: Tensor) -> bool:
    """Whether NumPy, a mapped file or another process may write to it, past PyTorch."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or storage.is_shared()


def is_unchanged(tensor: Tensor, copy: Tensor) -> bool:
    if torch_private.is_copy_on_write(copy):
        addresses = map(torch_private.address_to_read, (tensor, copy))
        if len({*addresses}) == 1 and (tensor.shape, tensor.stride()) == (
            copy.shape,
            copy.stride(),
        ):
            return True
    return tensor.dtype is copy.dtype and tensor.equal(copy)
