"""PyTorch's own backward, for a gradient that one of our kernels can't take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


class FirstMemory(NamedTuple):
    """Where a leaf's values lay in forward. An alias would count as a view of the user's."""

    storage: torch.UntypedStorage
    place: tuple[Any, ...]

    @classmethod
    def of(cls, x: Tensor) -> FirstMemory | None:
        place = x.storage_offset(), x.shape, x.stride()
        return cls(x.untyped_storage(), place) if x.is_leaf else None


def overwrite(own: Tensor, theirs: Tensor, first: FirstMemory | None) -> None:
    """Changes `own` past autograd, as the user has changed `theirs`.

    Views that were saved follow a write to its first memory, but not a new `.data`.
    """
    if first is None or first.storage is theirs.untyped_storage():
        own.data.copy_(theirs.detach())
    else:
        own.data.copy_(own.data.new_empty(0).set_(first.storage, *first.place))
        own.data = theirs.detach()
