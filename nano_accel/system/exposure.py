"""Whether a tensor may be written to past PyTorch, where no torch function mode sees it."""

from __future__ import annotations

import dataclasses
import enum
import weakref

from torch import Tensor, UntypedStorage, nn

from nano_accel.system import operating_system, torch_private


class _Origin(enum.Enum):
    PYTORCH = enum.auto()
    # As the memory of pretrained weights is.
    MAPPED_FILE = enum.auto()
    # An array or a buffer has lent it.
    BORROWED = enum.auto()


@dataclasses.dataclass
class _Weight:
    origin: _Origin
    # It had an alias when it was first seen, which may be an array or only a `state_dict`.
    is_suspect: bool


_weights: weakref.WeakKeyDictionary[UntypedStorage, _Weight] = weakref.WeakKeyDictionary()


def has_outside_writers(tensor: Tensor) -> bool:
    """Whether NumPy, a mapped file or another process may write to it, past PyTorch."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or storage.is_shared()


def has_aliases(tensor: Tensor) -> bool:
    """Whether another object has its memory. A DLPack export can't be told from a view."""
    is_owned = not tensor.requires_grad and torch_private.native_owners(tensor) > 1
    return is_owned or torch_private.other_views(tensor) > 0


def is_exposed(tensor: Tensor) -> bool:
    """Whether the code that is running may write to it unseen.

    Copying every weight that was loaded from a file would be too slow, so weights are looked at
    more closely. One that is only suspect counts as exposed until `acquit`.
    """
    if type(tensor) is not nn.Parameter:
        return has_outside_writers(tensor)
    known = _weights.get(storage := tensor.untyped_storage()) or _known(tensor)
    if known.origin is _Origin.PYTORCH and not storage.resizable():
        return torch_private.other_views(tensor) > 0  # `numpy()` may have been called
    return known.is_suspect or known.origin is _Origin.BORROWED


def may_be_read(tensor: Tensor) -> bool:
    """Of an exposed tensor: whether an array may show it, so that a write to it can't wait."""
    return torch_private.other_views(tensor) > 0 or _known(tensor).origin is _Origin.BORROWED


def acquit(tensor: Tensor) -> None:
    """It has stayed the same through a model's call."""
    if known := _weights.get(tensor.untyped_storage()):
        known.is_suspect = False


def _known(tensor: Tensor) -> _Weight:
    storage = tensor.untyped_storage()
    if (known := _weights.get(storage)) is None:
        is_suspect = torch_private.other_views(tensor) > 0
        known = _weights[storage] = _Weight(_origin(tensor), is_suspect)
    return known


def _origin(tensor: Tensor) -> _Origin:
    if tensor.untyped_storage().resizable():
        return _Origin.PYTORCH
    try:
        torch_private.lazy_clone(tensor.detach())  # it takes only memory that PyTorch allocated
    except RuntimeError:
        is_mapped = operating_system.is_in_a_mapped_file(torch_private.storage_address(tensor))
        return _Origin.MAPPED_FILE if is_mapped else _Origin.BORROWED
    return _Origin.PYTORCH
