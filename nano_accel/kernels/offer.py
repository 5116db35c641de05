"""What a kernel module gives for one call of a torch function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Way = Callable[..., Tensor]


class Offer(NamedTuple):
    """Each way takes `operands`. The first is PyTorch's own, unless it is the only one."""

    # The sizes that decide which way is fastest.
    question: str
    operands: tuple[Any, ...]
    ways: Mapping[str, Way]
    # The C file that the other ways need.
    source: str | None = None


def are_plain(*tensors: Any) -> bool:
    """Whether each is None, or an ordinary float32 or bf16 tensor."""
    return all(
        tensor is None
        or (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.dtype in (torch.float32, torch.bfloat16)
            and tensor.layout is torch.strided
            and tensor.is_cpu
            and not (tensor.is_nested or tensor.is_neg())
        )
        for tensor in tensors
    )


def product_dtype(*tensors: Any) -> torch.dtype | None:
    """The dtype of a product of these, under autocast too. None if the kernels don't have it."""
    if not are_plain(*tensors):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.bfloat16 if torch.get_autocast_dtype("cpu") is torch.bfloat16 else None
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return dtypes.pop() if len(dtypes) == 1 else None


def pair(value: Any) -> tuple[Any, ...]:
    """A size for both dimensions of an image, however it was given."""
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return sizes * 2 if len(sizes) == 1 else sizes
