"""Makes small layers count as large, and has each of our implementations win in turn."""

import contextlib
import sys

import pytest

from nano_accel.autotune import Tuner, trial
from nano_accel.capture import loop
from nano_accel.config.flags import parse
from nano_accel.graph import cache, recorder
from nano_accel.graph.rewrites import attention, dtypes, epilogue
from nano_accel.graph.rules import images, layers, movement, pointwise
from nano_accel.ops import arithmetic, catalog, gemm, linear
from nano_accel.passes import channels_last, fused, image_dtype
from nano_accel.system import native_library
from nano_accel.system.patching import patched

_OPERATORS = {sys.modules[operator.candidates.__module__] for operator in catalog.operators()}
_OF_GRAPH = attention, dtypes, epilogue, images, layers, movement, pointwise, recorder
THRESHOLDS = [
    *(
        (module, name, 1)
        for module in (*_OPERATORS, *_OF_GRAPH, gemm, channels_last, fused)
        for name in vars(module)
        if name.startswith("_FEWEST_")
    ),
    (linear, "_NARROWEST", 2),
    (fused, "_SMALLEST_FOR_SGD", 0),
]
# What wins in each turn, wherever it is a candidate. Every candidate of ours is in some turn.
TURNS = {
    "first": (
        "NHWC",
        "GEMM",
        "Winograd",
        "direct",
        "depthwise",
        "fused",
        "ours",
    ),
    "second": ("NHWC", "oneDNN", "im2col", "bmm"),
    "third": ("NHWC", "CSR", "sparse GEMM"),
}
_in_force = contextlib.ExitStack()


def need_workers():
    if sys.platform != "linux":
        pytest.skip("workers need Linux")


@contextlib.contextmanager
def forced(turn, workers=1, lowered=True):
    """In this process, and in that many warm workers."""
    if workers > 1:
        need_workers()
    with contextlib.ExitStack() as stack:
        for count in {1, workers}:
            stack.callback(_on_each, count, _release)
            _on_each(count, _force, turn, lowered)
        yield


@contextlib.contextmanager
def native_calls():
    """Gives the set of native kernels that run."""
    seen, call = set(), native_library.call
    with patched(native_library, "call", lambda *words: seen.add(words[0]) or call(*words)):
        yield seen


def in_workers(workers, function, *args):
    """What it gives in each warm worker of split mode. They must be able to import it."""
    from nano_accel.distributed.launch import warm  # it needs Linux
    from nano_accel.distributed.launch.split.pool import SplitPoolSpec

    pool = warm.current.pool(SplitPoolSpec.of(parse({"num_processes": workers})))
    for channel in pool.channels:
        channel.send((_in_worker, (function, *args)))
    return [channel.receive().result for channel in pool.channels]


def patch_until_released(*setting):
    _in_force.enter_context(patched(*setting))


def _on_each(workers, function, *args):
    return function(*args) if workers == 1 else in_workers(workers, function, *args)


def _in_worker(worker, function, *args):
    return function(*args)


def _force(turn, lowered):
    def choose(tuner, key, candidates, measure):
        known = {name for names in TURNS.values() for name in names} | {
            "PyTorch",
            "NCHW",
            *(way for kind in trial.Trial.__subclasses__() for way in (kind.usual, kind.rival)),
            trial.IN_TURN,
            *(name for kind in trial.Trial.__subclasses__() for name in kind("").later),
            *loop.CHOICES,
            *image_dtype.CHOICES,
        }
        assert all(name in known or arithmetic.of(name) for name in candidates), (
            f"give each of {candidates} a turn"
        )
        choice = next((name for name in TURNS[turn] if name in candidates), candidates[0])
        tuner.choices[key] = choice
        return choice

    cache.for_passes.cache_clear()  # the rules have read the thresholds
    for setting in (*(THRESHOLDS if lowered else ()), (Tuner, "choose", choose)):
        patch_until_released(*setting)


def _release():
    _in_force.close()
    cache.for_passes.cache_clear()
