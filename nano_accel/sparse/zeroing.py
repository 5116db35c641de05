"""Sets the pruned places of a tensor to 0, by selection, so that a NaN there vanishes."""

from __future__ import annotations

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Zeroing:
    """`masked_fill_` branches on each element. An AND of the bits is several times faster."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask.clone()
        self._bits: dict[torch.dtype, Tensor] = {}

    def is_for(self, mask: Tensor) -> bool:
        """By value, since a tensor's version misses writes through `.data`."""
        own = self._mask
        if (own.shape, own.stride(), own.device) != (mask.shape, mask.stride(), mask.device):
            return False
        if own.is_contiguous() and own.numel() % 8 == mask.storage_offset() % 8 == 0:
            own, mask = own.view(-1).view(torch.int64), mask.view(-1).view(torch.int64)
        return torch.equal(own, mask)

    def __call__(self, tensor: Tensor) -> None:
        tensor, kind = tensor.detach(), _INTEGERS.get(tensor.element_size())
        if kind is None or tensor.is_conj() or tensor.device != self._mask.device:
            tensor.masked_fill_(~self._mask.to(tensor.device), 0)
            return
        if kind not in self._bits:
            self._bits[kind] = self._mask.to(kind).neg_()
        tensor.view(kind).bitwise_and_(self._bits[kind])
