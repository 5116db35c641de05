"""The base of our functions that stand for PyTorch's operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """It has one result. If that gets None for a gradient, so do the operands, as in PyTorch's.

    A user's function may give None to stop a gradient. Zeros in its place would have the optimizer
    decay and move the weights behind it.
    """

    def __init_subclass__(cls) -> None:
        own_forward, own_backward = cls.forward, cls.backward

        def forward(ctx: Any, *arguments: Any) -> Any:
            ctx.set_materialize_grads(False)
            return own_forward(ctx, *arguments)

        def backward(ctx: Any, grad: Tensor | None) -> Any:
            return (None,) * len(ctx.needs_input_grad) if grad is None else own_backward(ctx, grad)

        for each in (forward, backward):
            setattr(cls, each.__name__, staticmethod(each))
        # Past PyTorch's Python wrapper, which is for `torch.func`. Ours never run under that.
        cls.apply = super(torch.autograd.Function, cls).apply  # type: ignore[method-assign,misc]
