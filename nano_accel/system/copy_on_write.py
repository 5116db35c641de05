"""Copies of tensors that cost nothing until one side is written to, however that is done."""

from __future__ import annotations

import contextlib
import ctypes
import weakref

from torch import Tensor, UntypedStorage

from nano_accel.system import torch_private

_SMALLEST_BYTES = 16 << 10
_SAMPLES = 32

# A token for each storage that has been copy-on-write without a break since it was stamped.
_tokens: weakref.WeakKeyDictionary[UntypedStorage, object] = weakref.WeakKeyDictionary()


def copy_of(tensor: Tensor) -> Tensor:
    """It is differentiable, as `clone` is."""
    if can_share(tensor):
        if not torch_private.is_copy_on_write(tensor):
            _tokens.pop(tensor.untyped_storage(), None)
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


def stamp(tensor: Tensor) -> object | None:
    """Equal to an earlier one only if its storage has not been written to. None if we can't tell.

    A storage stays copy-on-write after its clone has gone, until something asks for its address
    to write to. That copies nothing. A sample of the values stands guard over addresses that were
    handed out before.
    """
    if not can_share(tensor):
        return None
    storage = tensor.untyped_storage()
    token = _tokens.get(storage)
    if token is None or not torch_private.is_copy_on_write(tensor):
        try:
            torch_private.lazy_clone(tensor.detach())
        except RuntimeError:  # its memory is not from the usual allocator
            return None
        token = _tokens[storage] = object()
    words = storage.nbytes() // 4
    values = (ctypes.c_uint32 * words).from_address(torch_private.storage_address(tensor))
    return token, values[:: words // _SAMPLES | 1]


def end_stamps() -> None:
    while _tokens:
        _tokens.popitem()[0].data_ptr()  # which ends copy-on-write
