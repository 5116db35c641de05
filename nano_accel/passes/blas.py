"""Gives our GEMM the float32 products that PyTorch would hand to its BLAS."""

from __future__ import annotations

import array
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from nano_accel.autotune import timer
from nano_accel.engine.job import Job
from nano_accel.passes.interface import Automatic
from nano_accel.system import native_library, operating_system, torch_private
from nano_accel.system.patching import Shared

# As `Blas` in csrc/api/os.h.
_FUNCTIONS = "sgemm_", "cblas_sgemm_batch", "omp_get_max_threads", "omp_in_parallel"
# Rows, inputs and outputs of the layers that are timed. One choice serves all, so it must be clear.
_LAYERS = (64, 64, 64), (2048, 64, 64), (256, 512, 512)
_LEAST_GAIN = 1.15
_THEIRS = None, None, 0, None, None


class Blas(Automatic):
    name = "blas"

    def skip_reason(self, job: Job) -> str | None:
        if "matmul" not in job.report.applied:
            return "it needs the matmul pass"
        if not operating_system.IS_LINUX:
            return "only on Linux can PyTorch's BLAS be replaced"
        is_found = native_library.pytorchs_function(_FUNCTIONS[0])
        return native_library.why_missing() if is_found else "PyTorch has no BLAS"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        calls = array.array("q", [0])
        with (
            _redirecting.held(),
            job.reporting_use(self.name, "PyTorch's is as fast, or had no use"),
        ):
            choice = job.tuner.choose("sgemm", ("PyTorch", "ours"), _fastest)
            with _using(calls if choice == "ours" else None):
                try:
                    yield "PyTorch's own float32 products run in our GEMM"
                finally:
                    if calls[0]:
                        job.report.uses[self.name] = calls[0]


@contextlib.contextmanager
def _redirected() -> Iterator[None]:
    try:
        native_library.call("blas_install", [*map(native_library.pytorchs_function, _FUNCTIONS)])
        yield
    finally:
        native_library.call("blas_uninstall")


_redirecting = Shared(_redirected)


class _Local(threading.local):
    # As `BlasUse` in csrc/api/os.h.
    use: tuple[Any, ...] = _THEIRS
    scratch = torch.empty(0, dtype=torch.uint8, device="cpu")


_local = _Local()


@contextlib.contextmanager
def _using(calls: array.array[int] | None) -> Iterator[None]:
    """Inside, this thread's products are ours and are counted in `calls`, or else are theirs."""
    before, threads, owner = _local.use, torch.get_num_threads(), threading.get_ident()
    try:
        _local.use = _THEIRS
        if calls is not None:
            if len(_local.scratch) < (size := native_library.call("products_workspace")):
                with torch_private.unobserved():
                    _local.scratch = _local.scratch.new_empty(size)
            kernel = native_library.call("products_kernel")
            _local.use = kernel, _local.scratch, threads, calls, native_library.meter().in_blas
        native_library.call("blas_use", _local.use)
        yield
    finally:
        if threading.get_ident() == owner:
            _local.use = before
            native_library.call("blas_use", before)
        elif calls is not None:  # the call that the owner has followed is ending
            calls[0] = -(1 << 62)


def suspended() -> contextlib.AbstractContextManager[None]:
    """Inside, this thread's products go to PyTorch's BLAS."""
    return contextlib.nullcontext() if _local.use is _THEIRS else _using(None)


def _fastest() -> str:
    def run(calls: array.array[int] | None) -> None:
        with _using(calls):
            for x, weight in operands:
                y = x @ weight.t()
                y @ weight, y.t() @ x

    ones = functools.partial(torch.ones, dtype=torch.float32, device="cpu")
    with torch_private.unobserved(), torch.autocast("cpu", enabled=False):
        operands = [(ones(rows, inputs), ones(out, inputs)) for rows, inputs, out in _LAYERS]
        ways = {"PyTorch": None, "ours": array.array("q", [0])}
        found = timer.times({name: functools.partial(run, own) for name, own in ways.items()})
    return "ours" if found["ours"] * _LEAST_GAIN < found["PyTorch"] else "PyTorch"
