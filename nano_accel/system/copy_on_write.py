"""Copies of tensors that cost nothing until one side is written to, however that is done."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from torch import Tensor

from nano_accel.system import exposure, torch_private

_SMALLEST_BYTES = 16 << 10


def copy_of(tensor: Tensor) -> Tensor:
    """It is differentiable, as `clone` is."""
    return shared(tensor, Tensor.clone) if is_free(tensor) else tensor.clone()


def is_free(tensor: Tensor) -> bool:
    """Whether `copy_of` moves no data.

    The side that is written to moves to new memory. So a leaf is never shared: it may be a weight
    or a reused buffer, whose address the user has.
    """
    base = torch_private.base_of(tensor)
    return not (tensor if base is None else base).is_leaf and can_share(tensor)


def can_share(tensor: Tensor) -> bool:
    return is_large(tensor) and not exposure.has_outside_writers(tensor)


def is_large(tensor: Tensor) -> bool:
    """A smaller one is copied faster than it is shared."""
    return tensor.nbytes >= _SMALLEST_BYTES


def shared(tensor: Tensor, otherwise: Callable[[Tensor], Tensor]) -> Tensor:
    if can_share(tensor):
        with contextlib.suppress(RuntimeError):  # its memory is not from the usual allocator
            return torch_private.lazy_clone(tensor)
    return otherwise(tensor)


def is_unchanged(tensor: Tensor, copy: Tensor) -> bool:
    if torch_private.is_copy_on_write(copy):
        addresses = map(torch_private.address_to_read, (tensor, copy))
        if len({*addresses}) == 1 and (tensor.shape, tensor.stride()) == (
            copy.shape,
            copy.stride(),
        ):
            return True
    return tensor.dtype is copy.dtype and tensor.equal(copy)
