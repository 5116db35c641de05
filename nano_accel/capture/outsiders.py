"""What reaches a plan from outside: hooks, inputs with a history, and tensors to write to."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from nano_accel.system import exposure, torch_private
from nano_accel.system.topological import postorder

_JOINS = {"CatBackward0": torch.cat, "StackBackward0": torch.stack}


class Hook:
    """Stands for one that the user registers on a result, which has no node to keep it."""

    def __init__(self, function: Callable[[Tensor], Tensor | None]) -> None:
        self._table: dict[int, Any] = collections.OrderedDict()
        self.handle = RemovableHandle(self._table)
        self._table[self.handle.id] = function

    def __call__(self, grad: Tensor) -> Tensor | None:
        return next(iter(self._table.values()), lambda _: None)(grad)

    def apply_to(self, gradient: Tensor) -> None:
        """It is in our memory, so the hook gets a copy, which it may keep."""
        with torch.no_grad():
            found = self(own := gradient.clone())
            found = own if found is None else found
            if not isinstance(found, Tensor):
                raise TypeError(f"expected Variable, but hook returned '{type(found).__name__}'")
            if (found.shape, found.dtype) != (own.shape, own.dtype):
                raise RuntimeError("a hook has changed the size or the type of a gradient")
            gradient.copy_(found)


def joined(x: Any) -> tuple[Any, list[Tensor]]:
    """For leaves that were joined before the step began, as a physics-informed network's are.

    Gives the function with its dimension and the count, and the leaves. Or else None and no leaves.
    """
    if type(x) is Tensor and (node := x.grad_fn) and (function := _JOINS.get(node.name())):
        leaves = [getattr(each, "variable", None) for each, _ in node.next_functions]
        is_seen = x.retains_grad or any(torch_private.HOOKS_OF(x)) or torch_private.version(x)
        if not is_seen and all(each is not None and each.dtype is x.dtype for each in leaves):
            return (function, torch_private.joined_dimension(node), len(leaves)), leaves  # type: ignore[return-value]
    return None, []


def reaches_a_plan(tensors: list[Tensor]) -> bool:
    """Whether backward from one of them would come to a plan's result."""
    nodes = postorder([each.grad_fn for each in tensors], torch_private.next_nodes)
    return any(hasattr(each, "successor") for each in nodes)


def can_adopt(x: Tensor) -> bool:
    """Whether nothing else has its memory, so that the object can take a result's place."""
    is_whole = type(x) is Tensor and x.untyped_storage().nbytes() == x.nbytes
    return is_whole and not (exposure.has_aliases(x) or exposure.has_outside_writers(x))


def on_a_copy(function: Any, target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """For a function that gives a tensor with no history one, in place."""
    function(own := target.clone(), *args, **kwargs)
    return own
