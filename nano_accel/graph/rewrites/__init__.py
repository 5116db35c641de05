"""Each rewrite matches operations, and never a class or a model's name."""

from __future__ import annotations

from nano_accel.graph.nodes import Graph
from nano_accel.graph.rewrites import (
    attention,
    copies,
    dtypes,
    epilogue,
    low_rank,
    message_passing,
    padding,
    parts,
    pointwise,
    rotation,
    slopes,
    tying,
    windows,
)

# In this order: the patterns come before fusion, which would take their parts.
_REWRITES = (
    dtypes.widen,
    copies.remove,
    padding.fold,
    windows.unsplit,
    attention.fuse,
    message_passing.fuse,
    low_rank.fuse,
    rotation.recognise,
    slopes.line_up,
    pointwise.fuse,
    dtypes.narrow_images,
    parts.join,
    tying.recognise,
    copies.protect,
    epilogue.attach,
)


def apply(graph: Graph) -> None:
    for rewrite in _REWRITES:
        if rewrite(graph):
            graph.tidy()
