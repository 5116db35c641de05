"""Train an unchanged PyTorch loop faster on CPUs, with the same result."""

import importlib as _importlib
import typing as _typing

# Each name is imported when it is first used, so a program pays for no part that it leaves alone.
_PACKAGES = ("checkpoint", "optim", "passes", "runner", "sparse")
_HOMES = (
    "errors",
    "report",
    "api",
    "collectives",
    "comparison",
    "distributed.launch",
    "runner",
)  # the lightest first

if _typing.TYPE_CHECKING:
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
    from nano_accel.comparison import compare
    from nano_accel.distributed.launch import shutdown
    from nano_accel.errors import (
        ConfigError,
        DivergenceError,
        NanoAccelError,
        NanoAccelWarning,
        TransferError,
        WorkerError,
    )
    from nano_accel.report import Report
    from nano_accel.runner import Runner
else:

    def _load(name: str) -> object:
        try:
            from nano_accel.system.patching import collector_paused

            # A full collection would walk all of PyTorch's objects, which takes longer.
            with collector_paused():
                return _importlib.import_module(f"{__name__}.{name}")
        except AttributeError as error:  # Python would take it for a name that we lack, and drop it
            raise ImportError(f"{__name__}.{name} can't be imported: {error}") from error

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return _load(name)
        for home in _HOMES if name in __all__ else ():
            names = vars(_load(home))
            if name in names:
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_PACKAGES, *__all__})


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
    "compare",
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
