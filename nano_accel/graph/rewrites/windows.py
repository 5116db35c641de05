"""Adds a mask for each window to attention's scores as they are, with no view before or after.

Windowed attention splits the batch into images and windows only to add it. That would keep the
attention's rewrite from seeing the product under its softmax.
"""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from nano_accel.graph.nodes import Call, Graph, Meta, Node
from nano_accel.ir.expression import load
from nano_accel.ir.strides import dense_strides


def unsplit(graph: Graph) -> bool:
    changed = False
    for node in graph.of_kind("reshape"):
        (total,), shape = node.inputs, node.meta.shape
        if total.options.get("form") is not load(0) + load(1) or not total.is_private:
            continue
        (split, mask), sizes = total.inputs, total.meta.shape
        if split.kind != "reshape" or not split.is_private or mask.meta.requires_grad:
            continue
        is_same = (split.inputs[0].meta.shape, split.meta.shape) == (shape, sizes)
        if is_same and (len(shape), sizes[2:]) == (4, shape[1:]) and len(mask.meta.shape) == 5:
            assert total.call is not None
            node.call = dataclasses.replace(total.call, output=node.meta)
            node.inputs, changed = (split.inputs[0], _for_each_image(mask, sizes)), True
    return changed


def _for_each_image(mask: Node, sizes: tuple[int, ...]) -> Node:
    shape = torch.Size((sizes[0] * sizes[1], *mask.meta.shape[2:]))
    meta = Meta(shape, dense_strides(shape, range(4)), mask.meta.dtype, False)
    plain = functools.partial(_repeated, (*sizes[:2], *shape[1:]))
    return Node(Call("other", "repeat", meta, plain, {"is_constant": True}), [mask])


def _repeated(sizes: tuple[int, ...], mask: Tensor) -> Tensor:
    return mask.expand(sizes).clone(memory_format=torch.contiguous_format).flatten(0, 1)
