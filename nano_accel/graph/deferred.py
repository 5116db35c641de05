"""A tensor whose value has not been computed yet. It has no memory, so it can show none.

Its type is exactly `Tensor`, so that no branch can tell it apart. A torch function mode computes it
before it is used, and the same object is then an ordinary tensor. Where no mode is in force, as in
another thread, its own `__torch_dispatch__` does so, or one of the barriers.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from nano_accel.graph.nodes import Meta
from nano_accel.system import pytree, torch_private

# What these give does not depend on the values.
_PROPERTIES = (
    "device dtype is_cpu is_cuda is_meta is_mps is_nested is_quantized is_sparse itemsize layout "
    "nbytes ndim requires_grad shape"
)
_METHODS = (
    "__len__ dim element_size get_device is_complex is_contiguous is_floating_point numel size "
    "stride"
)
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {
    getattr(owner, name)
    for name in _METHODS.split()
    for owner in (Tensor, torch)
    if hasattr(owner, name)
}
KEY = "_nano_accel_pending"


class Source(Protocol):
    def resolve(self) -> None:
        """Turns each of its deferred tensors into an ordinary one."""


class Pending:
    """What a deferred tensor waits for. It does not keep the tensor alive."""

    __slots__ = "meta", "number", "source", "tensor", "value"
    # Of a tensor in which rows were skipped: what it will be, once they are filled in.
    value: Tensor

    def __init__(self, tensor: Tensor, source: Source, number: int, meta: Meta) -> None:
        self.tensor, self.source, self.number, self.meta = weakref.ref(tensor), source, number, meta
        own = vars(tensor)
        own[KEY], own["__torch_dispatch__"] = self, _dispatch


def _dispatch(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Native code has got hold of one, below autograd, as in `torch.Tensor(x)`."""
    args, kwargs = pytree.map_tensors(_value_from_below, (args, kwargs or {}))
    return function(*args, **kwargs)


def pending(value: Any) -> Pending | None:
    """None unless it is a deferred tensor."""
    return getattr(value, KEY, None) if type(value) is Tensor else None


def placeholder_for(source: Source, number: int, meta: Meta) -> Tensor:
    tensor = torch_private.tensor_without_memory(*meta)
    Pending(tensor, source, number, meta)
    return tensor


def resolved(tensor: Tensor) -> Tensor:
    while own := pending(tensor):
        own.source.resolve()
    return tensor


def resolve(values: Iterable[Any]) -> bool:
    """Gives whether any was deferred."""
    return bool([resolved(each) for each in values if pending(each)])


def fill(placeholder: Tensor, value: Tensor) -> None:
    """`value` is used up: nothing else in Python may hold it."""
    own, forwards = vars(placeholder), any(torch_private.tensor_hooks(placeholder))
    torch_private.swap(placeholder, value)
    meta = own.pop(KEY).meta
    del own["__torch_dispatch__"]
    # Native code may have kept the tensor without memory.
    Pending(value, _Successor(weakref.ref(value), placeholder, forwards), -1, meta)


def defer(tensor: Tensor, source: Source) -> Tensor:
    """Turns an ordinary tensor's object into a deferred one. Gives what it held."""
    holder = torch_private.tensor_without_memory(*(meta := Meta.of(tensor)))
    torch_private.swap(tensor, holder)
    Pending(tensor, source, -1, meta)
    return holder


@dataclasses.dataclass
class _Successor:
    """The source of a tensor without memory whose Python object has moved on to the value."""

    hollow: weakref.ref[Tensor]
    value: Tensor
    # Whether a gradient that reaches it goes on to the value.
    forwards: bool

    def resolve(self) -> None:
        with torch_private.unobserved(), torch.enable_grad():
            if (hollow := self.hollow()) is not None:
                fill(hollow, self.value.view_as(self.value))


def _value_from_below(tensor: Tensor) -> Tensor:
    """Autograd has seen a leaf. The gradient that reaches it goes on into the true graph."""
    if not (own := pending(tensor)):
        return tensor
    if isinstance(successor := own.source, _Successor):
        if not successor.forwards:
            successor.forwards = _forward_gradient(tensor, successor.value)
        return successor.value
    forwards, first = _forward_gradient(tensor, tensor), torch_private.next_sequence_number()
    resolved(tensor)
    if forwards:
        torch_private.run_last(tensor.grad_fn, first)  # after the leaf's gradient has come
        torch_private.forget_hook_table(tensor)
    return tensor


def _forward_gradient(leaf: Tensor, value: Tensor) -> bool:
    with torch_private.unobserved():
        if leaf.requires_grad:
            Tensor.register_hook(leaf, functools.partial(_backward, value))
        return leaf.requires_grad


def _backward(value: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        value.backward(grad, retain_graph=True)
