"""Gives PReLU's slopes the shape in which they are broadcast along the channels."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from nano_accel.graph.nodes import Call, Graph, Meta, Node


def line_up(graph: Graph) -> bool:
    found = [node for node in graph.of_kind("pointwise") if node.options.get("by_channel")]
    for node in found:
        assert node.call is not None
        x, slopes = node.inputs
        shape = torch.Size((*slopes.meta.shape, *[1] * (len(x.meta.shape) - 2)))
        meta = Meta(shape, (*slopes.meta.strides, *shape[1:]), *slopes.meta[2:])
        plain = functools.partial(Tensor.view, size=shape)
        node.inputs = x, Node(Call("reshape", "view", meta, plain, is_view=True), [slopes])
        node.call = dataclasses.replace(node.call, plain=_prelu)
    return bool(found)


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return torch.prelu(x, slopes.flatten())
