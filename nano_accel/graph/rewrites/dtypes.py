"""Chooses the dtype in which each value is held. Only what Python can reach must have plain's.

`widen` comes first, so that the other rewrites and the kernels meet float32 alone. Then
`narrow_images` holds in bf16 what a convolution would round anyway.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from nano_accel.graph.nodes import Call, Graph, Node
from nano_accel.graph.promises import Promised
from nano_accel.graph.rules.low_precision import BF16_IMAGES
from nano_accel.ops import layouts, low_rank
from nano_accel.ops.pointwise import Pointwise

_NARROW, _WIDE = torch.bfloat16, torch.float32
# A network's first layer gains nothing, and its input may need more digits.
_FEWEST_CHANNELS = 8
# They pick among the values of their operands, or average them.
_MOVERS = "cat", "max_pool2d", "avg_pool2d", "interpolate", "pad", "relu"


class _Casts:
    """Each is made once, however many calls need it."""

    def __init__(self) -> None:
        self._made: dict[tuple[Node, bool], Node] = {}

    def to(self, dtype: torch.dtype, node: Node, is_saved: bool = False) -> Node:
        """Where plain saves the user's own tensor, backward must notice a change to it."""
        if {node.meta.dtype, dtype} != {_NARROW, _WIDE}:
            return node
        if (
            node.kind == "cast"
            and not node.is_held
            and node.inputs[0].meta.dtype is dtype is _NARROW
        ):
            return node.inputs[0]
        key = node, is_saved and node.base.is_held
        if key not in self._made:
            self._made[key] = Node(call := _cast(node, dtype), [node])
            if key[1]:
                call.plain, call.options = _sharing_version, {"is_followed": True}
        return self._made[key]


def _cast(node: Node, dtype: torch.dtype) -> Call:
    function = Tensor.float if dtype is _WIDE else Tensor.bfloat16
    return Call("cast", function.__name__, node.meta._replace(dtype=dtype), function)


def _sharing_version(x: Tensor) -> Tensor:
    return layouts.Relaid.apply(x, Tensor.float)


def widen(graph: Graph) -> bool:
    if not any(node.meta.dtype is _NARROW for node in graph.nodes):
        return False
    _drop_casts(graph)
    casts = _Casts()
    for node in graph.nodes:
        is_narrow = node.base.meta.dtype is _NARROW and node.base.is_held
        if node.call is None or (is_narrow and node.call.is_view):
            continue
        if node.kind == "widen":
            is_cast = node.inputs[0].meta.dtype is _NARROW
            node.call = (
                _cast(node, _WIDE) if is_cast else dataclasses.replace(node.call, kind="copy")
            )
            continue
        inputs = [
            casts.to(_dtype_for(node, place), x, place in node.call.saves)
            for place, x in enumerate(node.inputs)
        ]
        meta = node.meta._replace(dtype=_WIDE)
        if is_narrow:
            _narrow_for_python(node, Node(node.call, inputs, meta))
        else:
            node.meta, node.inputs = meta, tuple(inputs)
    return True


def _narrow_for_python(node: Node, wide: Node) -> None:
    """If `wide`'s call saves it, then a change to the user's tensor is a change to it too."""
    node.call, node.inputs, wide.is_held = _cast(node, _NARROW), (wide,), wide.is_saved
    if wide.is_saved:
        node.call.plain = lambda x: Promised.apply(x, node.meta, True)


def _dtype_for(node: Node, place: int) -> torch.dtype:
    """Our GEMM reads a bf16 weight as it is. So a frozen one that must be copied is rounded."""
    assert node.call is not None
    meta = node.inputs[place].meta
    if (node.kind, place) != ("linear", 1) or min(meta.shape) <= low_rank.MOST_RANK:
        return _WIDE
    return _NARROW if place in node.call.needs and not meta.requires_grad else meta.dtype


def _drop_casts(graph: Graph) -> None:
    """The user's casts that undo a rounding which is now never made, or that repeat autocast's."""
    sources: dict[Node, Node] = {}
    for node in graph.nodes:
        node.inputs = tuple(sources.get(each, each) for each in node.inputs)
        node.find_base()
        if node.kind != "widen" and not node.options.get("follows_autocast"):
            continue
        (source,) = node.inputs
        if source.base.is_held:
            continue
        if not node.is_held and (node.kind == "widen" or source.is_private):
            sources[node] = source
        elif node.kind == "widen" and _may_stand_for(source, node):
            source.meta, source.number = node.meta, node.number
            source.is_held, source.is_visible, node.is_visible = True, node.is_visible, False
            sources[node] = source
        if node in sources:
            source.users = [each for each in source.users if each is not node] + node.users
    graph.tidy()


def _may_stand_for(source: Node, widened: Node) -> bool:
    """Whether Python may get the value itself, as a model's logits, in place of its copy."""
    is_own = source.base is source and source.meta.requires_grad == widened.meta.requires_grad
    is_unused = source.is_private and not source.is_saved
    return is_own and (is_unused or widened.options["is_plainly_same"])


def narrow_images(graph: Graph) -> bool:
    narrow = {*filter(_may_be_narrow, graph.of_kind("convolution"))}
    if not narrow:
        return False
    readers, casts = {*narrow}, _Casts()
    for node in reversed(graph.nodes):
        if node.call is None or node.base.is_held or node.meta.dtype is not _WIDE:
            continue
        if any(user in readers and node in _images_of(user) for user in node.users):
            if node.call.name in _MOVERS and node.kind != "fused":
                readers.add(node)
            if node in readers or _is_program(node):
                narrow.add(node)
    for node in graph.nodes:
        if node.call is None or node.kind == "cast":
            continue
        if node in narrow:
            node.meta = node.meta._replace(dtype=_NARROW)
        if _is_program(node):
            if node in narrow or not narrow.isdisjoint(node.inputs):
                node.call = _storing(node.call, node.meta.dtype)
            continue
        if node in narrow and node.kind == "convolution":
            plain = functools.partial(_in_float32, node.call.plain, _NARROW)
            node.call = dataclasses.replace(node.call, plain=plain)
        images = len(_images_of(node)) * (node in readers)
        node.inputs = tuple(
            casts.to(_NARROW, x) if place < images else casts.to(_WIDE, x) if x in narrow else x
            for place, x in enumerate(node.inputs)
        )
        node.find_base()
    return True


def _may_be_narrow(convolution: Node) -> bool:
    assert convolution.call is not None
    _, channels, *sides = convolution.inputs[0].meta.shape
    gains = channels >= _FEWEST_CHANNELS and len(sides) == 2  # along a row, Winograd needs float32
    is_allowed = convolution.call.is_lowered and convolution.options.get(BF16_IMAGES, False)
    return is_allowed and gains and not convolution.is_held


def _images_of(node: Node) -> tuple[Node, ...]:
    return node.inputs[:1] if node.kind == "convolution" else node.inputs


def _is_program(node: Node) -> bool:
    return isinstance(node.options.get("kernel"), Pointwise)


def _storing(call: Call, dtype: torch.dtype) -> Call:
    kernel = copy.copy(call.options["kernel"])
    kernel.dtype = dtype
    plain = functools.partial(_in_float32, call.plain, dtype)
    return dataclasses.replace(call, plain=plain, options=call.options | {"kernel": kernel})


def _in_float32(function: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor) -> Tensor:
    return function(*(x.float() if x.dtype is _NARROW else x for x in operands)).to(dtype)
