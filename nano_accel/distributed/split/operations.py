"""Classifies torch functions by what they do with a shard of the batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import pytree


def named(names: str) -> set[Any]:
    owners = (torch, Tensor)
    return {getattr(o, name) for name in names.split() for o in owners if hasattr(o, name)}


# These read no values.
METADATA_OPS = named(
    "size dim ndimension numel nelement __len__ stride is_contiguous is_floating_point is_complex "
    "element_size get_device storage_offset result_type is_inference"
) | {
    getattr(Tensor, name).__get__
    for name in (
        *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_leaf", "grad_fn"),
        *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse"),
        *("is_quantized", "is_mkldnn"),
    )
}
# These take only a type or a shape from their first operand, and those from all but their first.
_LIKE_FIRST = named(
    "new new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like empty_like full_like"
)
_LIKE_OTHERS = named("to type_as expand_as view_as reshape_as")
_SHAPED_BY_VALUES = named(
    "nonzero argwhere masked_select unique unique_consecutive bincount _pack_padded_sequence"
)
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_CUTS = named("__getitem__ narrow split chunk")


def read_operands(function: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values it reads."""
    if function in _LIKE_FIRST:
        return pytree.operands(args[1:], {})
    return (
        pytree.operands(args[:1], {}) if function in _LIKE_OTHERS else pytree.operands(args, kwargs)
    )


def results(function: Any, args: Args, output: Any) -> list[Tensor]:
    """The tensors that it made or changed."""
    if isinstance(output, Tensor):
        return [output]
    return [args[0]] if function is Tensor.__setitem__ else pytree.operands((output,), {})


def is_shaped_by_values(function: Any, args: Args, kwargs: Kwargs, masks: list[Tensor]) -> bool:
    """Whether two workers could get results of unrelated sizes. `masks` are its boolean rows."""
    if function is Tensor.__getitem__:
        return any(index is mask for index in pytree.operands(args[1:], {}) for mask in masks)
    if function is torch.nn.functional.one_hot:
        return kwargs.get("num_classes", (*args, -1)[1]) == -1
    return function in _SHAPED_BY_VALUES or (
        function is torch.where and len(args) + len(kwargs) < 2
    )


def counts_ids(function: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether its backward divides by how often each id occurs in the batch."""
    if function in (torch.embedding, torch.embedding_bag) and len(args) > 3:
        return bool(args[3])
    return bool(kwargs.get("scale_grad_by_freq"))


def takes_offsets(function: Any, args: Args) -> bool:
    """Whether it reads flat ids by offsets. PyTorch may crash if those are for other ids."""
    bags = torch.nn.functional.embedding_bag
    return function is torch.embedding_bag or (function is bags and args[0].dim() == 1)


def runs_backward(function: Any) -> bool:
    return function in _BACKWARDS


def cuts(function: Any) -> bool:
    return function in _CUTS


def name(function: Any) -> str:
    if getattr(function, "__name__", "") in ("__get__", "__set__"):
        function = function.__self__
    return f"`{getattr(function, '__name__', function)}`"
