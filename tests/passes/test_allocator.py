import platform
import subprocess
import sys

import pytest
import torch

from nano_accel import accelerate
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# In a fresh process, because earlier tests leave holes in this one's heap.
KEPT_MEGABYTES = """
import psutil
from nano_accel import accelerate

def held():
    return psutil.Process().memory_info().rss >> 20

def kept():
    block = b"x" * (200 << 20)
    del block
    return held() - before

before = held()
print(accelerate(kept)(), held() - before, kept())
"""


def test_freed_memory_is_kept_during_the_call_and_returned_after_it():
    output = subprocess.check_output([sys.executable, "-c", KEPT_MEGABYTES], text=True)
    during, after, in_a_later_plain_call = map(int, output.split())
    assert during > 150
    assert after < 50
    assert in_a_later_plain_call < 50


HOLES = """
import psutil, torch
from nano_accel import accelerate

def grown(model):
    x = torch.ones(1 << 20, requires_grad=True)
    before = psutil.Process().memory_info().rss
    for _ in range(20):
        y = x
        for _ in range(20):
            y = (y * 2).sin()  # keeps 4 MB for backward, and frees 4 MB
        y.sum().backward()
    return y, (psutil.Process().memory_info().rss - before) >> 20

y, megabytes = accelerate(grown)(torch.nn.Linear(100, 100))
assert y.data_ptr() % 64 == 0
assert y.detach().resize_(1 << 21)[0] == y[0]
print(megabytes)
"""


@pytest.mark.skipif(not native_library.loaded(), reason="no native library")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch may not use malloc")
def test_the_heap_stays_near_the_80_megabytes_that_a_step_holds():
    assert int(subprocess.check_output([sys.executable, "-c", HOLES])) < 150


@pytest.mark.skipif(not native_library.loaded(), reason="no native library")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch may not use malloc")
def test_pytorchs_allocations_are_redirected_only_during_the_call():
    assert not accelerate(lambda: native_library.call("allocator_install"))()
    assert native_library.call("allocator_install")
    native_library.call("allocator_uninstall")


def test_a_tensor_that_is_too_large_raises_the_plain_error():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        accelerate(lambda _: torch.empty(1 << 60, dtype=torch.uint8))(torch.nn.Linear(100, 100))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "libtcmalloc.so"),
        ("MALLOC_TRIM_THRESHOLD_", "1000"),
        ("GLIBC_TUNABLES", "glibc.malloc.mmap_max=9"),
    ],
)
def test_the_users_own_settings_are_kept(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    fast = accelerate(lambda: None)
    fast()
    assert "allocator" in fast.report.skipped
