"""Copies of tensors that cost nothing until one side is written to, however that is done."""

from __future__ import annotations

import contextlib
import weakref

from torch import Tensor, UntypedStorage

from nano_accel.system import torch_private

_SMALLEST_BYTES = 16 << 10

# Storages that may have been exported with DLPack. A write moves one that is shared copy-on-write,
# which would leave the export behind.
_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def copy_of(tensor: Tensor) -> Tensor:
    """It is differentiable, as `clone` is."""
    if can_share(tensor):
        with contextlib.suppress(RuntimeError):  # its memory is not from the usual allocator
            return torch_private.lazy_clone(tensor)
    return tensor.clone()


def can_share(tensor: Tensor) -> bool:
    if tensor.nbytes < _SMALLEST_BYTES or has_outside_writers(tensor):
        return False
    return tensor.untyped_storage() not in _pinned


def note_holders(tensor: Tensor) -> None:
    """Call it before making views of a user's tensor, which can't be told from exports."""
    if tensor.nbytes < _SMALLEST_BYTES or not tensor.is_leaf:
        return
    if torch_private.base_of(tensor) is None:
        is_owned = not tensor.requires_grad and torch_private.native_owners(tensor) > 1
        is_held = is_owned or torch_private.other_views(tensor) > 0
        (_pinned.add if is_held else _pinned.discard)(tensor.untyped_storage())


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
