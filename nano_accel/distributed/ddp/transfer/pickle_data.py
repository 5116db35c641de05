"""Pickles tensors, arrays, modules and optimizers with what plain pickle drops."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nano_accel.distributed.ddp.transfer.spans import Incoming, Outgoing
from nano_accel.errors import TransferError
from nano_accel.system import torch_private


class DataReducer:
    """Memory goes to `outgoing`, unless it came through `received` and returns to its sender.

    In a pickle the class `Incoming` stands for the receiver's instance of it.
    """

    def __init__(self, outgoing: Outgoing | None, received: Incoming | None) -> None:
        self._outgoing, self._received = outgoing, received

    def tensor(self, tensor: Tensor) -> Any:
        hooks = torch_private.hook_tables(tensor)
        state = tensor.grad if tensor.is_leaf else None, hooks if any(hooks) else None
        if not _is_plain(tensor):
            build, arguments = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:2]
            if nn.parameter.is_lazy(tensor):  # PyTorch's own pickle drops the dtype
                build, arguments = type(tensor), (tensor.requires_grad, None, tensor.dtype)
            return build, arguments, (*state, None), None, None, _finish_tensor
        storage = tensor.untyped_storage()
        if self._outgoing is not None and tensor.requires_grad:
            self._outgoing.will_be_written(storage.data_ptr())
        form = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        arguments = type(tensor), storage, tensor.dtype, form, tensor.requires_grad, tensor.is_leaf
        return _tensor, arguments, (*state, dict(vars(tensor)) or None), None, None, _finish_tensor

    def storage(self, storage: UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return NotImplemented
        if storage.nbytes() == 0:
            return UntypedStorage, ()
        if self._outgoing is None:
            return _storage, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes(),)
        return Incoming.storage, self._place(storage, storage.data_ptr(), storage.nbytes())

    def array(self, array: Any) -> Any:
        numpy = sys.modules["numpy"]
        usual = type(array) in (numpy.ndarray, numpy.memmap) and not array.dtype.hasobject
        if self._outgoing is None or not usual or array.nbytes == 0:
            return NotImplemented
        extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(extent for extent in extents if extent < 0)
        form = {"shape": array.shape, "dtype": array.dtype}
        if not array.flags.c_contiguous:
            form.update(strides=array.strides, offset=before)
        address = array.ctypes.data - before
        if (place := _place_in_file(array, address)) is not None:
            return _mapped_array, (*place, form)
        place = self._place(array, address, sum(map(abs, extents)) + array.itemsize)
        locked = None if array.flags.writeable else True
        return Incoming.array, (*place, form), locked, None, None, _lock_array

    def _place(self, owner: Any, address: int, length: int) -> tuple[Any, ...]:
        assert self._outgoing is not None
        origin = self._received.origin(address, length) if self._received else None
        if origin is not None:
            return Incoming, origin, length, True
        self._outgoing.add(owner, address, length)
        return Incoming, address, length, False


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind not in (Tensor, nn.Parameter) and (
        kind.__reduce_ex__ not in (Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__)
        or torch_private.overrides_dispatch(kind)
    ):
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not special


class RemoteGraph(torch.autograd.Function):
    """Stands for a graph in another process. Gradients that reached it would be lost."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise TransferError(
            "backward reached a tensor that was computed on the other side of an accelerated "
            "call, and its graph can't be sent along.\nCompute it and call backward in the same "
            "function, or detach it."
        )


def _tensor(
    kind: type[Tensor],
    storage: UntypedStorage,
    dtype: torch.dtype,
    form: tuple[Any, ...],
    requires_grad: bool,
    is_leaf: bool,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *form)
    if not is_leaf:
        tensor = RemoteGraph.apply(torch.empty(0, requires_grad=True), [tensor])
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    return tensor.requires_grad_() if requires_grad and is_leaf else tensor


def _finish_tensor(tensor: Tensor, state: tuple[Any, Any, Any]) -> None:
    gradient, hooks, attributes = state
    if gradient is not None:
        tensor.grad = gradient
    if hooks is not None:
        torch_private.set_hook_tables(tensor, hooks)
    if attributes is not None:
        vars(tensor).update(attributes)


def _storage(data: bytes) -> UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def _lock_array(array: Any, locked: bool) -> None:
    array.flags.writeable = not locked


def _place_in_file(array: Any, address: int) -> tuple[Any, ...] | None:
    """A read-only `numpy.memmap` may be larger than memory, so the receiver maps it again."""
    root = array
    while hasattr(root.base, "base"):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or getattr(root, "mode", None) != "r":
        return None
    if root.filename is None or not os.path.exists(root.filename):
        return None
    return type(array), os.fspath(root.filename), root.offset + address - root.ctypes.data


def _mapped_array(kind: type, path: str, start: int, form: dict[str, Any]) -> Any:
    import numpy

    return numpy.ndarray(buffer=numpy.memmap(path, mode="r", offset=start), **form).view(kind)


def holder(owner: nn.Module | Optimizer | DataLoader[Any]) -> Any:
    """Sends every attribute, where PyTorch's own pickling would drop some or refuse."""
    state = dict(vars(owner))
    if isinstance(owner, Optimizer):
        arguments = type(owner), torch_private.runs_step_hooks(type(owner).step)
        return _optimizer, arguments, state, None, None, _set_attributes
    methods = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    # By the class that defines each: torch.compile replaces those of `Module` with its own.
    kinds = (kind for kind in type(owner).__mro__ if kind is not nn.Module)
    homes = (getattr(vars(k).get(name), "__module__", None) for k in kinds for name in methods)
    if not all(home is None or home.startswith("torch.nn.") for home in homes):
        return NotImplemented
    state.pop(torch_private.CALL_SLOT, None)
    if isinstance(owner, DataLoader):
        state[torch_private.LOADER_ITERATOR] = None
    return _blank, (type(owner),), state, None, None, _set_attributes


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _optimizer(kind: type[Optimizer], runs_hooks: bool) -> Optimizer:
    """A class that skips `Optimizer.__init__` has no tables of hooks, and must not look for any."""
    if runs_hooks:
        # Before its state is unpickled: a scheduler's wrapper in it refers to the class's `step`.
        torch_private.enable_step_hooks(object.__new__(kind))
    return object.__new__(kind)


def _set_attributes(owner: Any, state: dict[str, Any]) -> None:
    vars(owner).update(state)
