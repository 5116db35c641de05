"""What a tuned peer starts with: an allocator that keeps its memory, and MKL at full width."""

from __future__ import annotations

import ctypes.util
import os
import subprocess
from pathlib import Path

_MKL_SOURCE = Path(__file__).with_name("full_width_mkl.c")


def variables(folder: Path) -> dict[str, str]:
    """The environment variables. It builds a library in `folder`, and so needs a C compiler.

    The allocator is tcmalloc, as Intel's launcher has it, or else glibc's with no trimming.
    """
    mkl = folder / "full_width_mkl.so"
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run([*compiler, "-shared", "-fPIC", "-o", mkl, _MKL_SOURCE], check=True)
    for name in ("tcmalloc", "tcmalloc_minimal"):
        if allocator := ctypes.util.find_library(name):
            return {"LD_PRELOAD": f"{mkl}:{allocator}", "TCMALLOC_RELEASE_RATE": "0"}
    return {"LD_PRELOAD": str(mkl), "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
