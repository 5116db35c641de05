"""Keeps freed memory in the process, so that each step reuses the last step's pages."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import os
import platform
import threading
import time
from collections.abc import Iterator

from nano_accel.engine.job import Job
from nano_accel.passes.interface import Automatic
from nano_accel.system import native_library, operating_system
from nano_accel.system.patching import Shared

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_LARGEST_MMAP_THRESHOLD = 32 << 20
# A call that follows within this time, as the next epoch does, finds its pages still there.
_SECONDS_UNTIL_TRIM = 10.0
# C++'s `new`, `delete`, and `delete` with a size.
_OPERATORS = "_Znwm", "_ZdlPv", "_ZdlPvm"


class Allocator(Automatic):
    """glibc gives large blocks back to the kernel, and the next step faults every page in again."""

    name = "allocator"

    def skip_reason(self, job: Job) -> str | None:
        if not operating_system.IS_LINUX or platform.libc_ver()[0] != "glibc":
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
            is_keeper = native_library.loaded() and native_library.call("keep_small_blocks")
            try:
                yield "freed memory is reused, not returned to the system"
            finally:
                if is_keeper:
                    native_library.call("free_small_blocks")


class _Trimmer:
    """Gives the heap's free pages back to the system, once no call has begun for a while."""

    def __init__(self) -> None:
        self._reset()
        operating_system.after_fork(self._reset)

    def _reset(self) -> None:
        self._lock, self._has_thread = threading.Lock(), False
        self._due: float | None = None

    def cancel(self) -> None:
        with self._lock:
            self._due = None

    def schedule(self) -> None:
        with self._lock:
            self._due = time.monotonic() + _SECONDS_UNTIL_TRIM
            if not self._has_thread:
                # `threading` does not list this one, so no user's code joins it or counts it.
                with contextlib.suppress(RuntimeError):  # Python is ending, or has too many
                    _thread.start_new_thread(self._wait, ())
                    self._has_thread = True

    def _wait(self) -> None:
        while True:
            time.sleep(0.25)
            with self._lock:
                if self._due is None or time.monotonic() >= self._due:
                    if self._due is not None:
                        _libc().mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
                        _libc().malloc_trim(0)
                    self._has_thread = False
                    return


_trimmer = _Trimmer()
_libc = functools.cache(lambda: ctypes.CDLL(None))


@contextlib.contextmanager
def _keep_memory() -> Iterator[None]:
    _trimmer.cancel()
    _libc().mallopt(_MMAP_MAX, 0)
    _libc().mallopt(_TRIM_THRESHOLD, -1)
    # csrc/os/linux_allocator.c says why glibc needs this help.
    is_hooked = native_library.loaded() and native_library.call("allocator_install", _operators())
    try:
        yield
    finally:
        if is_hooked:
            native_library.call("allocator_uninstall")
        # glibc can't resume adjusting its thresholds. These are the values it would end at.
        _libc().mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        _libc().mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _trimmer.schedule()


@functools.cache
def _operators() -> list[int | None]:
    """Those that PyTorch calls, if they are libstdc++'s own. Another's blocks aren't `malloc`'s."""
    runtime = ctypes.CDLL("libstdc++.so.6")
    own = [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in _OPERATORS]
    return own if own == [*map(native_library.pytorchs_function, _OPERATORS)] else [None] * 3


_keeping = Shared(_keep_memory)
