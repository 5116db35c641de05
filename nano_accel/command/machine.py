"""Describes this machine, and recommends flags for it."""

from __future__ import annotations

import torch

from nano_accel.autotune import cache
from nano_accel.ops import arithmetic
from nano_accel.system import cpus, native_library

# From here on, threads alone no longer keep the cores busy on a usual batch.
_MANY_CORES = 4


def description() -> str:
    threads, cores = cpus.allowed(), cpus.assign(1, None)[0]
    nodes = {core.node for core in cpus.physical_cores(threads)}
    fast = arithmetic.fast_here()
    flags = ['num_processes="auto"'] * (len(cores) >= _MANY_CORES or len(nodes) > 1)
    flags += ['precision="auto"'] * bool(fast)
    quota = f"; the CPU quota is {cpus.quota()}" if cpus.quota() else ""
    library = native_library.loaded()
    rows = {
        "CPU": cpus.name(),
        "usable cores": f"{len(cores)} ({len(threads)} threads; NUMA nodes: {len(nodes)}{quota})",
        "native bf16": "yes" if arithmetic.BF16 in fast else "no",
        "fast int16": "yes" if arithmetic.INT16 in fast else "no",
        "torch": torch.__version__,
        "kernels": library.variant if library else f"PyTorch's; {native_library.why_missing()}",
        "tuning cache": cache.folder() or "none; set XDG_CACHE_HOME to a folder of your own",
        "recommended": f"@accelerate({', '.join(flags)})" if flags else "@accelerate",
    }
    return "\n".join(f"{key:<13} {value}" for key, value in rows.items())
