"""Checksums of tensors and pytrees, to compare data between workers."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.tensor_bytes import as_bytes
from nano_accel.system import object_graph, pytree

_SMALL_BYTES = 16 << 10
_COLUMNS = 251  # a prime, so that the rows of an image don't line up with these


def of_tensors(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(b"".join(map(_digest, tensors)))


def of_tree(tree: Any) -> int:
    """Covers tensors, arrays, numbers and strings. Other objects count by their type alone."""
    parts = []
    for leaf in pytree.leaves(tree):
        if isinstance(leaf, Tensor):
            parts.append(_digest(leaf))
        elif type(leaf) in object_graph.ATOMS or hasattr(leaf, "__array_interface__"):
            parts.append(pickle.dumps(leaf))
        else:
            parts += [type(leaf).__name__.encode()]
            parts += map(_digest, pytree.tensors(leaf, objects=True))
    return zlib.crc32(b"".join(parts))


def _digest(tensor: Tensor) -> bytes:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested or not tensor.is_cpu:
        return b""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return _digest(tensor.to_sparse().coalesce().values())
    if tensor.is_quantized:
        return _digest(tensor.int_repr())
    head = repr((*tensor.shape, tensor.dtype)).encode()
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.nbytes <= _SMALL_BYTES:
        return head + as_bytes(tensor)
    # Row and column sums notice a changed order too, at ten times the speed of a CRC.
    if tensor.storage_offset() * tensor.element_size() % 8:
        tensor = tensor.clone()
    raw = tensor.view(-1).view(torch.uint8)
    used = len(raw) - len(raw) % (8 * _COLUMNS)
    table = raw[:used].view(torch.int64).view(-1, _COLUMNS)
    return head + as_bytes(table.sum(0)) + as_bytes(table.sum(1)) + as_bytes(raw[used:])
