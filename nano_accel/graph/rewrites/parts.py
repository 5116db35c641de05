"""Has the views that tile a value, as `qkv[0]`, `qkv[1]` and `qkv[2]` do, share one gradient."""

from __future__ import annotations

import dataclasses
import functools

from nano_accel.graph.nodes import Graph, Node
from nano_accel.graph.rules.pointwise import is_large
from nano_accel.ir import strides
from nano_accel.ops import parts


def join(graph: Graph) -> bool:
    for source in dict.fromkeys(node.inputs[0] for node in graph.of_kind("strided")):
        if len(source.users) < 2 or source.base.is_held or not _is_tiled(source):
            continue
        calls = [node.call for node in source.users if node.call]
        whole = functools.partial(parts.parts_of, [call.plain for call in calls])
        for place, (node, call) in enumerate(zip(source.users, calls, strict=True)):
            options = call.options | {"whole": whole, "place": place}
            node.call = dataclasses.replace(call, options=options)
    return False


def _is_tiled(source: Node) -> bool:
    users, meta = source.users, source.meta
    if not (meta.requires_grad and is_large(meta)):
        return False
    if not all(node.kind == "strided" and node.meta.requires_grad for node in users):
        return False
    forms = {(node.meta.shape, node.options["window"][0]) for node in users}
    offsets = tuple(node.options["window"][1] for node in users)
    is_all = len(users) * users[0].meta.numel == meta.numel
    return is_all and len(forms) == 1 and strides.are_tiles(*forms.pop(), offsets)
