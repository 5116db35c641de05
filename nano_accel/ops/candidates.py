"""What an operator declares, and the candidates that it gives for one call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nano_accel.ops.rows import LiveRows

Implementation = Callable[..., Any]


class Candidates(NamedTuple):
    """Each implementation takes `operands`. The first runs where nothing is measured."""

    # The tuning key: the sizes that decide which is fastest.
    key: str
    operands: tuple[Any, ...]
    implementations: Mapping[str, Implementation]
    # Those that need the native library.
    native: Collection[str]
    # Whether autocast would hand PyTorch's kernel a bf16 copy of each operand.
    lowers: bool = False
    # Gives those to time in their place, where they would draw numbers, mislead or take long.
    timed: Callable[[], Candidates] | None = None
    # Given the fastest implementation, gives more candidates that start from it.
    then: Callable[[Candidates, str], Candidates] | None = None
    # The only rows of the first operand that are needed. The result's others must be finite.
    rows: LiveRows | None = None
    # False if the caller counts the operator for the report itself.
    is_counted: bool = True
    # Whether ours skip the rows whose gradient is zero, which timing does not show. PyTorch's is
    # then timed with its own BLAS, since with our GEMM it would tie.
    gains_unseen: bool = False


Offer = Callable[[], Candidates | None]
# Given an operator's name, it gives the fastest that is offered, or None if that is PyTorch's. It
# keeps the answer for as long as its second argument lives, for operands of the kind in its third.
Fastest = Callable[[str, object, Hashable, Offer], Implementation | None]


class Operator(NamedTuple):
    """A torch function with other implementations. It becomes the pass called `name`."""

    name: str
    function: Callable[..., Any]
    # Takes the function's own arguments. None leaves the call to PyTorch.
    candidates: Callable[..., Candidates | None]
    # For the report: what the pass does, and what it does without the native library, if anything.
    does: str
    does_without_ours: str | None = None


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


def gemm_dtype(*tensors: Any) -> torch.dtype | None:
    """The dtype of a GEMM of these, under autocast too. None if the kernels don't have it."""
    if not are_plain(*tensors):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.bfloat16 if torch.get_autocast_dtype("cpu") is torch.bfloat16 else None
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return dtypes.pop() if len(dtypes) == 1 else None
