import platform
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nano_accel import accelerate
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# In a fresh process, because earlier tests leave holes in this one's heap.
KEPT_MEGABYTES = """
import psutil, threading, time
from nano_accel import accelerate
from nano_accel.passes import allocator

def held():
    return (psutil.Process().memory_info().rss >> 20) - before

def kept():
    block = b"x" * (200 << 20)
    del block
    return held()

before = 0
before = held()
print(accelerate(kept)(), accelerate(held)(), threading.active_count())
allocator._SECONDS_UNTIL_TRIM = 0.2
accelerate(held)()
for _ in range(600):
    time.sleep(0.1 * (held() >= 50))
print(held(), kept())
"""


def test_freed_memory_is_kept_for_the_next_call_and_returned_when_none_comes():
    output = subprocess.check_output([sys.executable, "-c", KEPT_MEGABYTES], text=True)
    during, in_the_next, threads, later, in_a_later_plain_call = map(int, output.split())
    assert min(during, in_the_next) > 150
    assert max(later, in_a_later_plain_call) < 50
    assert threads == 1


def test_small_tensors_of_every_size_keep_their_values_beside_another_thread():
    def churn():
        draw, held = random.Random(0), {}
        for _ in range(20_000):
            value, size = draw.randrange(300), draw.choice([1, 16, 17, 8191, draw.randrange(9000)])
            assert value not in held or held[value].eq(value).all()
            held[value] = torch.full((size,), float(value))
            assert held[value].data_ptr() % 64 == 0
        return held

    def both():
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(churn)
            return churn(), other.result()

    torch.testing.assert_close(*accelerate(both)())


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
    assert not accelerate(lambda: native_library.call("allocator_install", [None] * 3))()
    assert native_library.call("allocator_install", [None] * 3)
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
