"""Turns state into values that `torch.load(weights_only=True)` accepts, and back."""

from __future__ import annotations

import collections
import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from nano_accel.checkpoint.file import CheckpointError

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_SEQUENCES = (list, tuple, set)
_KEPT_MAPPINGS = (collections.OrderedDict, collections.Counter)
_ARRAY, _BYTES, _INTEGER = "numpy.ndarray", "bytes.hex", "int.hex"
_LONGEST_INTEGER_BITS = 2000


def stored(value: Any, where: str) -> Any:
    """Refuses now what would otherwise make a file that can never be loaded."""
    numpy = sys.modules.get("numpy")
    if type(value) is int and value.bit_length() > _LONGEST_INTEGER_BITS:
        return {_INTEGER: hex(value)}
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, bytes):
        return {_BYTES: value.hex()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if numpy and isinstance(value, numpy.generic) and type(value.item()) in _AS_THEY_ARE:
        return value.item()
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(numpy.array(value, order="C"))}
    if isinstance(value, Mapping):
        items = {stored(k, where): stored(v, f"{where}[{k!r}]") for k, v in value.items()}
        return _like(value, items)
    for kind in _SEQUENCES:
        if isinstance(value, kind):
            return kind(stored(item, f"{where}[{i}]") for i, item in enumerate(value))
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint can't hold.\nUse tensors, "
        "numbers, strings, lists and dicts, or an object with `state_dict` and `load_state_dict`."
    )


def restored(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy()
        if value.keys() == {_BYTES}:
            return bytes.fromhex(value[_BYTES])
        if value.keys() == {_INTEGER}:
            return int(value[_INTEGER], 16)
        return _like(value, {key: restored(item) for key, item in value.items()})
    return type(value)(map(restored, value)) if type(value) in (list, tuple) else value


def _like(old: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if type(old) not in _KEPT_MAPPINGS:
        return items
    new: Any = copy.copy(old)  # a module's state dict keeps its layers' versions in an attribute
    new.clear()
    new.update(items)
    return new
