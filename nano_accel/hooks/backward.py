"""Intercepts `backward` and `torch.autograd.grad`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nano_accel.hooks import patches, seats
from nano_accel.system import torch_private


class Request(NamedTuple):
    """One run of the autograd engine. `accumulates` is true for `backward`, false for `grad`."""

    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    allow_unused: bool
    accumulates: bool
    # Keywords that newer versions of PyTorch give the engine, which are passed on as they are.
    others: Mapping[str, Any] = {}

    @classmethod
    def of(cls, *args: Any, accumulate_grad: bool, **others: Any) -> Request:
        """From the engine's own arguments."""
        unused = [others.pop("allow_unreachable")] if "allow_unreachable" in others else []
        return cls._make((*args, *unused, accumulate_grad, others))

    def scaled(self, factor: float) -> Request:
        return self._replace(seeds=tuple(s if s is None else s * factor for s in self.seeds))

    def nodes(self) -> list[Any]:
        """Every node of the graph once, in an order fixed by the graph."""
        found = [root.grad_fn if isinstance(root, Tensor) else root.node for root in self.roots]
        seen: dict[Any, None] = {}
        for node in found:
            if node is not None and node not in seen:
                seen[node] = None
                found += [edge[0] for edge in node.next_functions]
        return list(seen)

    def leaves(self) -> list[Tensor]:
        """The leaf tensors that the roots depend on, in that order."""
        bare = [root for root in self.roots if isinstance(root, Tensor) and root.grad_fn is None]
        ends = (node for node in self.nodes() if not node.next_functions)
        return bare + [node.variable for node in ends if hasattr(node, "variable")]


Proceed = Callable[[Request], Any]
Wrapper = Callable[[Proceed, Request], Any]


def _wrap(engine: Callable[..., Any]) -> Callable[..., Any]:
    def plain(request: Request) -> Any:
        return engine(*request[:-2], accumulate_grad=request.accumulates, **request.others)

    def entry(*args: Any, **kwargs: Any) -> Any:
        hooks = seats.hooks()
        if hooks is None:
            return engine(*args, **kwargs)
        request = Request.of(*args, **kwargs)
        if request.accumulates and hooks.plans is not None:
            hooks.plans.leave()  # on torch 2.8, no mode sees `torch.autograd.backward`
        return hooks.backward.around(plain)(request)

    return entry


patch = patches.shared(torch_private.ENGINE_ENTRY, _wrap)
