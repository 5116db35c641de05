"""Has a lookup add its gradient to that of the head whose weight its table is."""

from __future__ import annotations

import dataclasses
import functools

from nano_accel.graph.nodes import Graph
from nano_accel.ops import embedding


def recognise(graph: Graph) -> bool:
    for node in graph.of_kind("embedding"):
        table = node.inputs[1]
        if node.call and table.call is None and any(user.kind == "linear" for user in table.users):
            run = functools.partial(embedding.tied, padding=node.options["padding"])
            options = {"run": run, "operator": "embedding"}
            node.call = dataclasses.replace(node.call, kind="native", options=options)
    return False
