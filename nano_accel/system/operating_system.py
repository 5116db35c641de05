"""What differs between Linux, macOS and Windows. csrc/os has the same for C."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
NAME = {"linux": "Linux", "win32": "Windows", "darwin": "macOS"}.get(sys.platform, sys.platform)

OUR_LIBRARY = "libnano_accel.dll" if IS_WINDOWS else "libnano_accel.so"
# The one in torch/lib through which its OpenMP runtime is found.
PYTORCHS_LIBRARY = {"Windows": "libiomp5md.dll", "macOS": "libtorch_cpu.dylib"}.get(
    NAME, "libtorch_cpu.so"
)
# The one that torch.compile looks for.
CPP_COMPILER = {"Windows": "cl", "macOS": "clang++"}.get(NAME, "g++")
# As `MEMORY_BASIC_INFORMATION` has them, in 32-bit words.
_REGION_WORDS, _TYPE_WORD, _MEM_MAPPED = 12, 10, 0x40000


def after_fork(function: Callable[[], object]) -> None:
    """Has it called in each forked child."""
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=function)


def signals(*names: str) -> tuple[signal.Signals, ...]:
    """Those of them that this system has."""
    return tuple(signal.Signals[name] for name in names if name in signal.Signals.__members__)


def is_private(folder: Path) -> bool:
    """Whether only this user can write to it. Windows sees to that in a user's own folders."""
    status = folder.stat()
    return IS_WINDOWS or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def is_in_a_mapped_file(address: int) -> bool:
    """False where that can't be told."""
    if sys.platform == "win32":
        region = (ctypes.c_uint32 * _REGION_WORDS)()
        size = ctypes.c_size_t(ctypes.sizeof(region))
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, size)
        return region[_TYPE_WORD] == _MEM_MAPPED
    # The table takes milliseconds to read, so one reading serves a model's weights.
    for _ in range(2 * IS_LINUX):
        if any(address in span for span in _mapped_files(int(time.monotonic()))):
            return True
        _mapped_files.cache_clear()
    return False


@functools.lru_cache(maxsize=1)
def _mapped_files(second: int) -> list[range]:
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (span.split(b"-") for span, _, _, _, inode, *_ in rows if inode != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
