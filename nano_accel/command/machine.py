"""Describes this machine, and recommends flags for it."""

from __future__ import annotations

import torch

from nano_accel.autotune import cache
from nano_accel.system import cpus, native_library

# From here on, threads alone no longer keep the cores busy on a usual batch.
_MANY_CORES = 4


def description() -> str:
    threads, cores = cpus.allowed(), cpus.assign(1, None)[0]
    nodes = {core.node for core in cpus.physical_cores(threads)}
    has_bf16 = cpus.has_native(torch.bfloat16)
    flags = ['num_processes="auto"'] * (len(cores) >= _MANY_CORES or len(nodes) > 1)
    flags += ['precision="auto"'] * has_bf16
    quota = f"; the CPU quota is {cpus.quota()}" if cpus.quota() else ""
    library = native_library.loaded()
    rows = {
        "CPU": cpus.name(),
        "usable cores": f"{len(cores)} ({len(threads)} threads; NUMA nodes: {len(nodes)}{quota})",
        "native bf16": "yes" if has_bf16 else "no",
        "torch": torch.__version__,
        "kernels": library.variant if library else f"PyTorch's; {native_library.why_missing()}",
        "tuning cache": cache.folder() or "none; set XDG_CACHE_HOME to a folder of your own",
        "recommended": f"@accelerate({', '.join(flags)})" if flags else "@accelerate",
    }
    return "\n".join(f"{key:<13} {value}" for key, value in rows.items())
