"""Asks the installed PyTorch about a call, by making it on tiny tensors that lie as the real ones.

Only a CPU kernel knows its result's strides: the meta device often has others.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from nano_accel.graph.nodes import OUTPUT, Meta, ViewMeta
from nano_accel.ir.strides import dense_strides
from nano_accel.system import torch_private


@dataclasses.dataclass(frozen=True)
class Known:
    """A function of tensors. Its answers are kept, and serve every other that has the same key."""

    key: Hashable
    function: Callable[..., Tensor] = dataclasses.field(compare=False)

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def asked(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    shape: Sequence[int] | None = None,
    whole: int = 0,
    dtype: torch.dtype = torch.float32,
) -> tuple[Meta, list[int]]:
    """The result of that shape, and `Call.saves`. It raises for wrong arguments or another dtype.

    The last `whole` dimensions keep their sizes. Without a shape, the result has those that the
    function makes of them, after the first tensor's others.
    """
    small = tuple(_miniature(each, whole) for each in tensors)
    output, saves = (_remembered if isinstance(function, Known) else _tried)(function, small)
    if output.dtype is not dtype or not output.numel:
        raise TypeError("it gives no values of that dtype")
    if shape is None:
        leading = len(output.shape) - whole
        shape = *tensors[0].shape[:leading], *output.shape[leading:]
    strides = _enlarged(output, tuple(shape), small, tensors)
    return output._replace(shape=torch.Size(shape), strides=strides), [*saves]


def _tried(function: Callable[..., Tensor], small: Sequence[Meta]) -> tuple[Meta, list[int]]:
    operands = [*map(_zeros, small)]
    is_cast = torch.is_autocast_enabled("cpu")  # the answer is kept for calls without it
    exact = torch.autocast("cpu", enabled=False) if is_cast else contextlib.nullcontext()
    with exact, noting_saved() as saved:
        output = function(*operands)
    base = torch_private.base_of(output)
    is_view = base is not None and all(base is not torch_private.base_of(x) for x in operands)
    return (ViewMeta if is_view else Meta).of(output), places_of(saved, operands, output)


_remembered = functools.lru_cache(maxsize=4096)(_tried)


def _inner_first(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """A dimension of one value has the stride of the next outer one."""
    return sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] > 1, -dim))


def _miniature(tensor: Tensor, whole: int) -> Meta:
    """At most two values along each dimension, in the same order and with the same gaps."""
    sizes, real = tensor.shape, tensor.stride()
    shape = [size if dim >= len(sizes) - whole else min(size, 2) for dim, size in enumerate(sizes)]
    strides, end, own_end = [0] * len(shape), 1, 1
    for dim in _inner_first(sizes, real):
        if real[dim] >= end:
            strides[dim] = own_end + (real[dim] > end)
            end, own_end = real[dim] * max(sizes[dim], 1), strides[dim] * max(shape[dim], 1)
        elif real[dim] and sizes[dim] > 1:
            raise ValueError("its dimensions overlap")
        elif real[dim]:  # nothing steps along it, but PyTorch still compares its stride
            strides[dim] = own_end - 1
    return Meta(tuple(shape), tuple(strides), tensor.dtype, tensor.requires_grad)


def _zeros(meta: Meta) -> Tensor:
    count = max((1, *(size * step for size, step in zip(meta.shape, meta.strides, strict=True))))
    values = torch.zeros(count, dtype=meta.dtype, device="cpu")
    if meta.requires_grad:
        values = values.requires_grad_().clone()  # a leaf could not be changed in place
    return values.as_strided(meta.shape, meta.strides)


def _enlarged(
    output: Meta, shape: tuple[int, ...], small: Sequence[Meta], tensors: Sequence[Tensor]
) -> tuple[int, ...]:
    order = _inner_first(output.shape, output.strides)[::-1]
    if output.strides == dense_strides(output.shape, order):
        return dense_strides(shape, order)
    for own, real in zip(small, tensors, strict=True):
        if (own.shape, own.strides, real.shape) == (output.shape, output.strides, shape):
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
