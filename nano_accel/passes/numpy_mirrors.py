"""NumPy has no bf16, and little for float16, so it gets a float32 copy that is kept in step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.graph import deferred
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.system import pytree, torch_private


class Mirror:
    """An array shares its tensor's memory, so a write to either must show in the other."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self.source, self._copy, self._seen = source.data, copy.data, copy.data.clone()

    @property
    def has_array(self) -> bool:
        return torch_private.other_views(self._copy) > 0

    def to_tensor(self) -> None:
        # As bits, since a NaN differs from itself.
        changed = self._copy.view(torch.int32) != self._seen.view(torch.int32)
        if changed.any():
            with torch.inference_mode(self.source.is_inference()):
                self.source[changed] = self._copy[changed].to(self.source.dtype)

    def to_array(self) -> None:
        with torch.inference_mode(self._copy.is_inference()):
            self._seen = self._copy.copy_(self.source).clone()


class Mirrors(list[Mirror]):
    def export(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs `Tensor.numpy` or the like."""
        copy = deferred.resolved(proceed(Tensor.float, args[:1], {}))
        array = function(copy, *args[1:], **kwargs)
        if copy.numel():
            self.append(Mirror(deferred.resolved(args[0]), copy))
        return array

    def in_step(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs a function, which sees what was written to the arrays, as they see its writes."""
        operands = [
            each for each in pytree.operands(args, kwargs) if torch_private.has_memory(each)
        ]
        used = []
        for mirror in self[:]:
            if not mirror.has_array:
                mirror.to_tensor()
                self.remove(mirror)
            elif any(torch_private.are_aliases(each, mirror.source) for each in operands):
                mirror.to_tensor()
                used.append(mirror)
        output = proceed(function, args, kwargs)
        for mirror in used:
            mirror.to_array()
        return output

    def end(self) -> None:
        while self:
            self.pop(0).to_tensor()
