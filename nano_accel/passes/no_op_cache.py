"""Intercepting a torch function costs microseconds, which a tiny model would notice."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import pytree


class NoOpCache:
    """Remembers the kinds of model call in which a pass found nothing to do."""

    def __init__(self) -> None:
        self.worked = False
        self._idle: set[Any] = set()

    def kind(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Starts a call. None if the pass may leave it alone."""
        tensors = pytree.operands(args, kwargs) or pytree.tensors((args, kwargs), objects=True)
        sizes = [tensor.numel() for tensor in tensors]
        kind = (module, module.training, torch.is_grad_enabled(), *sizes)
        self.worked = False
        return None if kind in self._idle else kind

    def ended(self, kind: Any) -> None:
        if not self.worked:
            self._idle.add(kind)
