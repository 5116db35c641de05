"""Finds from the autograd graph which rows of an embedding table a backward will write to."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nano_accel.hooks.backward import Request
from nano_accel.system import torch_private

# A smaller table is all-reduced whole in the time that picking its rows takes.
_MIN_TABLE_BYTES, _MIN_ROWS = 1 << 20, 2048


def touched_rows(request: Request, leaves: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    """By id, the large tables that are only looked up, with all the indices that were used."""
    rows: dict[int, list[Tensor]] = {id(leaf): [] for leaf in leaves if is_table(leaf)}
    for root in request.roots:
        rows.pop(id(root), None)
    for node in request.nodes() if rows else ():
        for next_node, _ in node.next_functions:
            key = id(getattr(next_node, "variable", None))
            if key in rows:
                try:
                    indices = torch_private.embedded_rows(node)
                except RuntimeError:  # the graph is used up, which backward itself will report
                    indices = None
                if indices is None:
                    del rows[key]
                else:
                    rows[key].append(indices.reshape(-1).long().clone())
    return rows


def is_table(leaf: Tensor) -> bool:
    is_long = leaf.dim() == 2 and leaf.shape[0] >= _MIN_ROWS
    return is_long and leaf.numel() * leaf.element_size() >= _MIN_TABLE_BYTES
