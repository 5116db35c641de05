"""A tensor whose value has not been computed yet. It has no memory, so it can show none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from nano_accel.graph.nodes import Meta
from nano_accel.system import pytree, torch_private

# What these give does not depend on the values.
_PROPERTIES = "is_cpu is_cuda is_meta is_mps is_nested is_quantized is_sparse layout"
_METHODS = "__len__ element_size get_device is_complex is_contiguous is_floating_point numel stride"
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {
    getattr(owner, name)
    for name in _METHODS.split()
    for owner in (Tensor, torch)
    if hasattr(owner, name)
}
_CPU = torch.device("cpu")


class Source(Protocol):
    def resolve(self) -> None:
        """Turns each of its deferred tensors into an ordinary one."""

    def extend(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Records a call that is made outside the model, or gives None."""


class Deferred(Tensor):
    """Any use but a look at its metadata computes it. The same object is then a plain tensor."""

    _source: Source
    _number: int
    _meta: Meta

    # Models ask for these all the time, and here that costs less than in a function mode.
    shape = property(lambda self: self._meta.shape)
    dtype = property(lambda self: self._meta.dtype)
    ndim = property(lambda self: len(self._meta.shape))
    device = property(lambda self: _CPU)

    def dim(self) -> int:
        return len(self._meta.shape)

    def size(self, dim: int | None = None) -> Any:
        with torch_private.unobserved():
            return self._meta.shape if dim is None else Tensor.size(self, dim)

    @property
    def requires_grad(self) -> bool:
        return self._meta.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        resolved(self).requires_grad = value

    def as_subclass(self, cls: Any) -> Any:
        return resolved(self).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in METADATA:
            first = args[0] if args else None
            source = first._source if type(first) is Deferred else None
            if source and (output := source.extend(function, args, kwargs)) is not None:
                return output
            if resolve(pytree.tensors((args, kwargs))):
                return function(*args, **kwargs)
        with torch_private.without_subclasses():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Native code has got hold of one, below autograd, as in `torch.Tensor(x)`."""
        for tensor in pytree.tensors((args, kwargs)):
            if type(tensor) is Deferred:
                _resolve_from_below(tensor)
        return operator(*args, **(kwargs or {}))


def placeholder_for(source: Source, number: int, meta: Meta) -> Deferred:
    own = torch_private.tensor_without_memory(Deferred, *meta)
    own._source, own._number, own._meta = source, number, meta
    return own


def resolved(tensor: Tensor) -> Tensor:
    while type(tensor) is Deferred:
        if (successor := vars(tensor).get("_successor")) is None:
            tensor._source.resolve()
            continue
        with torch_private.unobserved(), torch.enable_grad():
            fill(tensor, successor.view_as(successor))
    return tensor


def resolve(values: Iterable[Any]) -> bool:
    """Gives whether any was deferred."""
    return bool([resolved(each) for each in values if type(each) is Deferred])


def fill(placeholder: Tensor, value: Tensor) -> None:
    """`value` is used up: nothing else in Python may hold it."""
    own = vars(placeholder)
    torch_private.swap(placeholder, value)
    placeholder.__class__, value.__class__ = Tensor, Deferred
    # Native code may have kept the tensor without memory, as checkpointing does with its inputs.
    vars(value).update(_meta=own.pop("_meta"), _source=None, _successor=placeholder)
    for name in ("_source", "_number", "_successor"):
        own.pop(name, None)


def defer(tensor: Tensor, source: Source, number: int) -> Tensor:
    """Turns an ordinary tensor's object into a deferred one. Gives what it held."""
    holder: Any = torch_private.tensor_without_memory(Deferred, *(meta := Meta.of(tensor)))
    torch_private.swap(tensor, holder)
    tensor.__class__, holder.__class__ = Deferred, Tensor
    vars(tensor).update(_source=source, _number=number, _meta=meta)
    return holder


def _resolve_from_below(placeholder: Deferred) -> None:
    """Autograd has seen a leaf. The gradient that reaches it goes on into the true graph."""
    learns = placeholder.requires_grad
    with torch_private.unobserved():
        if learns:
            placeholder.register_hook(lambda grad: placeholder.backward(grad, retain_graph=True))
    first = torch_private.next_sequence_number()
    resolved(placeholder)
    if learns:
        torch_private.run_last(placeholder.grad_fn, first)  # after the leaf's gradient has come
        torch_private.forget_hook_table(placeholder)
