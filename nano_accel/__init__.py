"""Train an unchanged PyTorch loop faster on CPUs, with the same result."""

from nano_accel.patching import collector_paused as _collector_paused

# A full collection would walk all of PyTorch's objects, and take longer than these imports.
with _collector_paused():
    from nano_accel import checkpoint, optim, passes, sparse
    from nano_accel.api import NanoTrainer, accelerate, setup
    from nano_accel.collectives import (
        all_gather,
        all_reduce,
        barrier,
        is_main,
        local,
        no_sync,
        rank,
        world_size,
    )
    from nano_accel.errors import (
        ConfigError,
        DivergenceError,
        NanoAccelError,
        NanoAccelWarning,
        TransferError,
        WorkerError,
    )
    from nano_accel.launch import shutdown
    from nano_accel.report import Report

    # isort: split
    # The runner is a user of the names above.
    from nano_accel.runner import Runner

__all__ = [
    "ConfigError",
    "DivergenceError",
    "NanoAccelError",
    "NanoAccelWarning",
    "NanoTrainer",
    "Report",
    "Runner",
    "TransferError",
    "WorkerError",
    "accelerate",
    "all_gather",
    "all_reduce",
    "barrier",
    "checkpoint",
    "is_main",
    "local",
    "no_sync",
    "optim",
    "passes",
    "rank",
    "setup",
    "shutdown",
    "sparse",
    "world_size",
]
