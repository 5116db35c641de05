"""Keeps the replicas in sync: compares their weights, and broadcasts worker 0's RNG state."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence

from torch import Tensor, nn

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint
from nano_accel.errors import DivergenceError
from nano_accel.system import random_state, torch_private


def rng_checksum() -> int:
    return zlib.crc32(pickle.dumps(random_state.get()))


def align_generators(group: Group, checksums: Sequence[int]) -> None:
    """Worker 0's generators are the plain call's, even after it has done something alone."""
    if len(set(checksums)) > 1:
        random_state.put(
            group.broadcast_object(random_state.get(), "aligning the random generators")
        )


def version_sum(parameters: Sequence[Tensor]) -> int:
    """Counts the writes to `parameters` without reading them."""
    return sum(torch_private.version(p) for p in parameters if not nn.parameter.is_lazy(p))


def compare(group: Group, parameters: Sequence[Tensor]) -> None:
    checksums = group.barrier("comparing the weights", fingerprint.of_tensors(parameters))
    others = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if others:
        raise DivergenceError(
            f"The weights of worker {others[0]} are no longer those of worker 0.\n"
            "Change weights on every worker alike: not under `if is_main():`, and not from an "
            "unseeded generator or the clock."
        )
