"""The process-wide flags by which PyTorch chooses a kernel or a dtype.

Work that is done later, or in a worker, must be done under the flags that the user's call had.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nano_accel.system import torch_private

_FLAGS: list[Any] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    *torch_private.BACKEND_FLAGS,
]
(_DTYPE, _ONEDNN, _FLASH, _MATH, _PRECISION), _SETTERS = zip(*_FLAGS, strict=True)


class BackendFlags(NamedTuple):
    default_dtype: torch.dtype
    onednn: bool
    flash_attention: bool
    math_attention: bool
    matmul_precision: str

    @classmethod
    def now(cls) -> BackendFlags:
        return tuple.__new__(cls, (_DTYPE(), _ONEDNN(), _FLASH(), _MATH(), _PRECISION()))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Only the flags that differ are set, since other threads share them."""
        with contextlib.ExitStack() as undo:
            for change, wanted, current in zip(_SETTERS, self, self.now(), strict=True):
                if wanted != current:
                    undo.callback(change, current)
                    change(wanted)
            yield
