"""Turns samples into bytes and back, quicker than PyTorch pickles tensors."""

from __future__ import annotations

import ctypes
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from nano_accel import torch_private
from nano_accel.comm.raw import as_bytes
from nano_accel.parallel import trial
from nano_accel.parallel.rows import stride_order


def pack(samples: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(samples)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    with torch_private.unpickling():
        return pickle.loads(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.requires_grad:
            raise pickle.PicklingError("a sample is part of a graph")
        if type(value) is not Tensor or not trial.is_dense(value) or vars(value):
            return NotImplemented
        # Only its own values, in its own layout: it is often a view of the whole dataset.
        order = stride_order(value)
        dense = value.resolve_conj().resolve_neg().permute(order).contiguous()
        return _tensor, (as_bytes(dense), tuple(value.shape), order, value.dtype)


def _tensor(data: bytes, shape: tuple[int, ...], order: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_permuted(shape, order, dtype=dtype)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
