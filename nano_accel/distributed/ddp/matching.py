"""Lists the leaves of a backward pass in one order on all the workers.

Their graphs may differ: a worker with fewer rows may take another kernel or layout. So a leaf is
never known by its place in a graph.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.hooks.backward import Request
from nano_accel.system import torch_private


def by_first_use(leaves: Sequence[Tensor], request: Request) -> list[Tensor]:
    """The user's code makes the same calls on every worker, whichever kernels they end in."""
    first: dict[int, tuple[float, int]] = {id(leaf): (math.inf, 0) for leaf in leaves}
    for node in request.nodes() if len(leaves) > 1 else ():
        for place, (next_node, _) in enumerate(node.next_functions):
            if (key := id(getattr(next_node, "variable", None))) in first:
                first[key] = min(first[key], (torch_private.sequence_number(node), place))
    return sorted(leaves, key=lambda leaf: (leaf.shape, first[id(leaf)]))


def have_one_graph(group: Group, request: Request, known: Sequence[Tensor]) -> bool:
    """Only then do the workers finish their gradients in the same order."""
    places, nodes = {id(leaf): place for place, leaf in enumerate(known)}, request.nodes()
    shape = [(node.name(), places.get(id(getattr(node, "variable", None)))) for node in nodes]
    return len(set(group.barrier("starting backward", zlib.crc32(repr(shape).encode())))) == 1
