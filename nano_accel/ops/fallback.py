"""PyTorch's own backward, for a gradient that one of our kernels can't take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import pytree, torch_private


def recomputed(
    function: Callable[..., Any],
    operands: Sequence[Any],
    wanted: Sequence[bool],
    *grads: Tensor,
) -> list[Tensor | None]:
    """Runs `function` again, and back, for the gradients of the `wanted` operands.

    They can be differentiated again wherever PyTorch's can, and else raise as PyTorch's do.
    """
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch_private.unobserved():
        # Aliases, since one operand may be another, or be computed from it.
        own = [
            x.view_as(x).requires_grad_() if is_wanted else x
            for x, is_wanted in zip(operands, wanted, strict=True)
        ]
        outputs = tuple(pytree.tensors(function(*own)))
    leaves = tuple(x for x, is_wanted in zip(own, wanted, strict=True) if is_wanted)
    again = torch.is_grad_enabled()
    found = iter(torch_private.gradients(outputs, grads, leaves, again, create_graph=again))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def overwrite(own: Tensor, theirs: Tensor, address: int | None) -> None:
    """Changes `own` past autograd, as the user has changed `theirs`, which was at `address`.

    Views that were saved follow a write, but not a new `.data`.
    """
    if theirs.is_leaf and address not in (None, torch_private.storage_address(theirs)):
        own.data = theirs.detach()
    else:
        own.data.copy_(theirs.detach())
