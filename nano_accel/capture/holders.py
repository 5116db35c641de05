"""Tells whether anyone else holds one of a frame's tensors, or has changed it."""

from __future__ import annotations

import operator
import sys
import weakref
from typing import Any

from torch import Tensor

from nano_accel.system import torch_private

_requires_grad = operator.attrgetter("requires_grad")
_address = Tensor.data_ptr
# In a frame's `values`, in a watch, and in the call that counts them.
_OUR_REFERENCES = 3


class Watch:
    """It is made while nobody else has the tensors in those slots of `values`."""

    def __init__(self, values: list[Any], slots: list[int]) -> None:
        self.slots, self.tensors = slots, [values[slot] for slot in slots]
        self._storages = [each.untyped_storage() for each in self.tensors]
        self._handles = [*map(torch_private.storage_handle, self._storages)]
        self._unheld = self._marks()

    def _marks(self) -> list[Any]:
        tensors = self.tensors
        return [
            *map(sys.getrefcount, tensors),
            *map(weakref.getweakrefcount, tensors),
            *map(len, map(vars, tensors)),
            *map(torch_private.native_owners, tensors),
            *map(torch_private.VERSION, tensors),
            *map(_requires_grad, tensors),
            *map(_address, tensors),  # `share_memory_` moves it
            *map(sys.getrefcount, self._storages),
            *map(torch_private.storage_owners, self._handles),
        ]

    def taken(self) -> set[int]:
        """The slots of those that are held, or have been changed."""
        if (marks := self._marks()) == self._unheld:
            return set()
        pairs = enumerate(zip(marks, self._unheld, strict=True))
        return {self.slots[n % len(self.slots)] for n, (now, usual) in pairs if now != usual}


def holds_any(values: list[Any], slots: list[int]) -> bool:
    """Whether the user has one of those results now."""
    return max(map(sys.getrefcount, map(values.__getitem__, slots))) > _OUR_REFERENCES
