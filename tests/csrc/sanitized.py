"""The pytest plugin with which test_sanitizers.py has a process load the sanitized library."""

import os
from pathlib import Path

import pytest

from nano_accel.system import native_library

# A kept workspace is larger than a kernel has asked for, and would hide an overrun.
native_library.PATH, native_library._LARGEST_KEPT = Path(os.environ["SANITIZED_LIBRARY"]), -1
_called, _typed = set(), native_library.Library._typed
native_library.Library._typed = lambda library, name: _called.add(name) or _typed(library, name)


@pytest.fixture(autouse=True)
def exact_blocks(request, monkeypatch):
    """Only past the end of a block does AddressSanitizer see a read."""
    if hasattr(request.module, "GUARD_BYTES"):
        monkeypatch.setattr(request.module, "GUARD_BYTES", 0)
    # With this the allocator's pass, which pads each block, stands aside.
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "65536")


def pytest_terminal_summary(terminalreporter):
    declared = native_library.loaded().manifest["functions"]
    kernels = {name for name in declared if declared[name]["per_variant"]}
    missed = sorted(name for name in kernels - _called if not name.endswith("_workspace"))
    terminalreporter.write_line(f"kernels that did not run: {' '.join(missed)}")
