"""Asks the installed PyTorch about a call, by making it on tiny tensors that lie as the real ones.

Only a CPU kernel knows its result's strides: the meta device often has others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from nano_accel.graph.nodes import OUTPUT, Meta
from nano_accel.ops.program import dense_strides


def asked(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    shape: Sequence[int] | None = None,
    whole: int = 0,
) -> tuple[Meta, list[int]]:
    """The float32 result of that shape, and `Call.saves`. It raises for wrong arguments.

    The last `whole` dimensions keep their sizes. Without a shape, the result has those that the
    function makes of them, after the first tensor's others.
    """
    with noting_saved() as saved:
        small, output = _tried(function, tensors, whole)
    if type(output) is not Tensor or output.dtype is not torch.float32 or not output.numel():
        raise TypeError("it gives no float32 values")
    if shape is None:
        leading = output.dim() - whole
        shape = *tensors[0].shape[:leading], *output.shape[leading:]
    strides = _enlarged(output, tuple(shape), small, tensors)
    meta = Meta(torch.Size(shape), strides, output.dtype, output.requires_grad)
    return meta, places_of(saved, small, output)


def strides_of(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], shape: Sequence[int], whole: int
) -> tuple[int, ...]:
    """As `asked`, for a result of any dtype."""
    small, output = _tried(function, tensors, whole)
    return _enlarged(output, tuple(shape), small, tensors)


def _tried(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], whole: int
) -> tuple[list[Tensor], Tensor]:
    small = [_miniature(each, whole) for each in tensors]
    is_cast = torch.is_autocast_enabled("cpu")  # the answer is kept for calls without it
    with torch.autocast("cpu", enabled=False) if is_cast else contextlib.nullcontext():
        return small, function(*small)


def _inner_first(tensor: Tensor) -> list[int]:
    """A dimension of one value has the stride of the next outer one."""
    sizes, strides = tensor.shape, tensor.stride()
    return sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] > 1, -dim))


def _miniature(tensor: Tensor, whole: int) -> Tensor:
    """At most two zeros along each dimension, in the same order and with the same gaps."""
    sizes, real = tensor.shape, tensor.stride()
    shape = [size if dim >= len(sizes) - whole else min(size, 2) for dim, size in enumerate(sizes)]
    strides, end, own_end = [0] * len(shape), 1, 1
    for dim in _inner_first(tensor):
        if real[dim] >= end:
            strides[dim] = own_end + (real[dim] > end)
            end, own_end = real[dim] * max(sizes[dim], 1), strides[dim] * max(shape[dim], 1)
        elif real[dim] and sizes[dim] > 1:
            raise ValueError("its dimensions overlap")
        elif real[dim]:  # nothing steps along it, but PyTorch still compares its stride
            strides[dim] = own_end - 1
    values = torch.zeros(own_end, dtype=tensor.dtype, device="cpu")
    if tensor.requires_grad:
        values = values.requires_grad_().clone()  # a leaf could not be changed in place
    return values.as_strided(shape, strides)


def _enlarged(
    output: Tensor, shape: tuple[int, ...], minis: Sequence[Tensor], tensors: Sequence[Tensor]
) -> tuple[int, ...]:
    order = _inner_first(output)[::-1]
    if output.stride() == dense_strides(output.shape, order):
        return dense_strides(shape, order)
    for small, real in zip(minis, tensors, strict=True):
        if (small.shape, small.stride(), real.shape) == (output.shape, output.stride(), shape):
            return real.stride()
    raise ValueError("it is neither dense nor like an operand")


@contextlib.contextmanager
def noting_saved() -> Iterator[list[Tensor]]:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        yield saved


def places_of(saved: Sequence[Tensor], operands: Sequence[Tensor], output: Tensor) -> list[int]:
    """As `Call.saves`."""
    storages = [each.untyped_storage() for each in saved]
    # The output first: it may be an operand that was changed in place.
    known = {id(t.untyped_storage()): place for place, t in enumerate(operands)}
    known[id(output.untyped_storage())] = OUTPUT
    return [known[id(storage)] for storage in storages if id(storage) in known]
