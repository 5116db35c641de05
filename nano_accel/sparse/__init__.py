"""Sparse training, with or without `accelerate`. docs/sparsity.md is the manual."""

from nano_accel.sparse.algorithms import GMP, SET, RigL, Static
from nano_accel.sparse.attachment import finalize
from nano_accel.sparse.base import SparsityAlgorithm, attached
from nano_accel.sparse.compaction import compact
from nano_accel.sparse.config import Group, configure

__all__ = [
    "GMP",
    "SET",
    "Group",
    "RigL",
    "SparsityAlgorithm",
    "Static",
    "attached",
    "compact",
    "configure",
    "finalize",
]
