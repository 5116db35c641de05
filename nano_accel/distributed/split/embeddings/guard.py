"""Tensor subclasses that make a sharded tensor look like the whole table to the user's code.

For the length of the call, each view of sharded memory has one of these classes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.distributed.split.embeddings import lookup
from nano_accel.distributed.split.embeddings.dispatch import ShardedDispatch
from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import ShardedStorage
from nano_accel.graph import deferred
from nano_accel.graph.rules.signature import spelled
from nano_accel.hooks import patches
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import pytree, torch_private

# These read no values.
_METHODS = "size dim ndimension nelement storage_offset result_type is_inference"
_PROPERTIES = "shape ndim dtype device requires_grad is_leaf grad_fn is_xpu is_mkldnn"
_METADATA = {
    *deferred.METADATA,
    *spelled(_METHODS, [torch, Tensor]),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
}
_ADDRESSES = {"data_ptr", "untyped_storage"}
# These hand out the memory itself, or need the whole gradient while backward runs.
_NEED_IT_WHOLE = _ADDRESSES | {
    *("storage", "numpy", "__array__", "__dlpack__", "share_memory_", "apply_", "map_", "map2_"),
    *("grad", "register_hook", "register_post_accumulate_grad_hook"),
}
# These only compare addresses.
_ADDRESS_COMPARERS = (
    "nano_accel.system.snapshot",
    "nano_accel.distributed.launch.",
    "nano_accel.distributed.ddp.transfer.",
)

_owners: Owners | None = None


class SplitTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with torch_private.without_subclasses():
            if _owners is None or function in _METADATA:
                return function(*args, **(kwargs or {}))
            return _run(_owners, function, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _whole_copy(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _whole_copy(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_whole_copy(self))

    def tolist(self) -> Any:
        return _whole_copy(self).tolist()


class SplitParameter(SplitTensor, nn.Parameter):
    pass


_GUARDED: dict[type, type] = {Tensor: SplitTensor, nn.Parameter: SplitParameter}
_PLAIN = {guarded: plain for plain, guarded in _GUARDED.items()}


def mark(tensor: Tensor, storage: ShardedStorage) -> Tensor:
    if type(tensor) in _GUARDED:
        tensor.__class__ = _GUARDED[type(tensor)]
    storage.aliases[id(tensor)] = tensor
    return tensor


def unmark(storages: Iterable[ShardedStorage]) -> None:
    for storage in storages:
        for tensor in list(storage.aliases.values()):
            tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
        storage.aliases.clear()


def every_tensor() -> list[Tensor]:
    """An earlier `state_dict()`, for one, shares the table's memory without being in the model."""
    return [each for each in gc.get_objects() if type(each) in _GUARDED]


@contextlib.contextmanager
def guarding(owners: Owners) -> Iterator[None]:
    """Also covers the common ways to read a tensor that PyTorch does not tell its class of."""
    global _owners
    data: Any = Tensor.data

    def set_data(tensor: Tensor, value: Any) -> None:
        if isinstance(value, SplitTensor) and not isinstance(tensor, SplitTensor):
            with torch_private.without_subclasses():
                _unshard(owners, [value], "it became another tensor's `.data`")
        data.__set__(tensor, value)

    def converting(plain: Any) -> Any:
        @functools.wraps(plain)
        def convert(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(value, SplitTensor) for value in (*args, *kwargs.values())):
                return SplitTensor.__torch_function__(plain, (), args, kwargs)
            return plain(*args, **kwargs)

        return convert

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.wrap("Tensor.data", lambda _: property(data.__get__, set_data)))
        for name in ("tensor", "as_tensor", "asarray"):
            stack.enter_context(patches.wrap(name, converting))
        _owners = owners
        try:
            yield
        finally:
            _owners = None
            unmark(owners.storages.values())


def _run(owners: Owners, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = getattr(function, "__name__", "")
    if function in lookup.FUNCTIONS:
        storage = owners.find(args[1])
        if storage is not None and lookup.is_ordinary(storage.table, args[0], args[1], kwargs):
            return lookup.run(owners, storage, function, args[0], kwargs)
    if name == "__set__":
        if function.__self__ is Tensor.data and not args[0].is_set_to(args[1]):
            _unshard(owners, args, "its `.data` was replaced")
        return function(*args)
    if name in _NEED_IT_WHOLE:
        if not (name in _ADDRESSES and _only_compares_addresses()):
            _unshard(owners, pytree.operands(args, kwargs), f"it was given to `{name}`")
        return function(*args, **kwargs)
    if name == "__get__":
        output = function(*args)
    else:
        with ShardedDispatch(owners):
            output = function(*args, **kwargs)
    for tensor in pytree.operands((output,), {}):
        if type(tensor) is Tensor and (storage := owners.find(tensor)):
            mark(tensor, storage)
    return output


def _unshard(owners: Owners, tensors: Iterable[Tensor], why: str) -> None:
    owners.unshard((storage.table for t in tensors if (storage := owners.find(t))), why)


def _only_compares_addresses() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_ADDRESS_COMPARERS)


def _whole_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if type(tensor) is SplitParameter:
        copy = nn.Parameter(copy, tensor.requires_grad)
    vars(copy).update(vars(tensor))
    return copy
