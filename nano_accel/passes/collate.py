"""`default_collate`, without making a tensor of each sample's NumPy array."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

# Larger samples are copied faster by PyTorch's threads than twice by us.
_LARGEST_BYTES = 16 << 10
_FEWEST_SAMPLES = 8
_CONTAINERS = dict, tuple, list


def has_arrays(sample: Any) -> bool:
    if type(sample) in _CONTAINERS:
        return any(map(has_arrays, sample.values() if type(sample) is dict else sample))
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(sample, (numpy.ndarray, numpy.generic))


def collated(batch: Any) -> Any:
    is_usual = type(batch) is list and len(batch) >= _FEWEST_SAMPLES and has_arrays(batch[0])
    return _joined(batch) if is_usual else default_collate(batch)


def _joined(batch: Any) -> Any:
    """Whatever is unusual goes to PyTorch, which also raises the errors."""
    first, kind = batch[0], type(batch[0])
    if not has_arrays(first) or {*map(type, batch)} != {kind}:
        return default_collate(batch)
    if kind not in _CONTAINERS:
        stacked = _stacked(batch)
        return default_collate(batch) if stacked is None else stacked
    if _handler(kind) is not None or {*map(len, batch)} != {len(first)}:
        return default_collate(batch)
    if kind is dict:
        return {key: _joined([sample[key] for sample in batch]) for key in first}
    return [*map(_joined, zip(*batch, strict=True))]


def _stacked(arrays: Sequence[Any]) -> Tensor | None:
    first, numpy = arrays[0], sys.modules["numpy"]
    if type(first) is numpy.ndarray:
        handlers = _handler(numpy.ndarray), _handler(Tensor)
        if handlers != ("collate_numpy_array_fn", "collate_tensor_fn") or not _is_usual(first):
            return None
        if len({(each.dtype, each.shape, each.strides) for each in arrays}) > 1:
            return None
    elif _handler(type(first)) != "collate_numpy_scalar_fn" or first.dtype.char == "?":
        return None  # some versions of PyTorch refuse NumPy's bools
    if first.dtype.char not in "?bBhilqefd" or not first.dtype.isnative:
        return None
    # The clone has PyTorch's own memory, which no array can reach.
    return torch.from_numpy(numpy.array(arrays)).clone(memory_format=torch.contiguous_format)


def _is_usual(array: Any) -> bool:
    """From four dimensions on, `stack` may give channels-last. It refuses negative strides."""
    has_steps = all(step > 0 and step % array.itemsize == 0 for step in array.strides)
    return 0 < array.nbytes <= _LARGEST_BYTES and array.ndim < 4 and has_steps


def _handler(kind: type) -> str | None:
    """The name of PyTorch's function in `default_collate_fn_map`. Another's counts as nameless."""
    home = default_collate.__globals__
    table = home["default_collate_fn_map"]
    found = table.get(kind) or next((table[key] for key in table if issubclass(kind, key)), None)
    if found is None:
        return None
    return found.__name__ if getattr(found, "__globals__", None) is home else ""
