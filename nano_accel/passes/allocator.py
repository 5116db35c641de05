"""Keeps freed memory in the process, so that each step reuses the last step's pages."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

from nano_accel.engine.job import Job
from nano_accel.passes.interface import Automatic
from nano_accel.system import native_library
from nano_accel.system.patching import Shared

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_LARGEST_MMAP_THRESHOLD = 32 << 20


class Allocator(Automatic):
    """glibc gives large blocks back to the kernel, and the next step faults every page in again."""

    name = "allocator"

    def skip_reason(self, job: Job) -> str | None:
        if platform.libc_ver()[0] != "glibc":
            return "the C library is not glibc"
        if any(name in os.environ.get("LD_PRELOAD", "") for name in ("malloc", "tbb")):
            return "another allocator is preloaded"
        chosen = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_"}
        if chosen & set(os.environ) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
            return "the environment has its own malloc settings"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with _keeping.held():
            yield "freed memory is reused, not returned to the system"


@contextlib.contextmanager
def _keep_memory() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    # csrc/arch/allocator.c says why glibc needs this help.
    is_hooked = native_library.loaded() and native_library.call("allocator_install")
    try:
        yield
    finally:
        if is_hooked:
            native_library.call("allocator_uninstall")
        # glibc can't resume adjusting its thresholds. These are the values it would end at.
        libc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
        libc.malloc_trim(0)


_keeping = Shared(_keep_memory)
