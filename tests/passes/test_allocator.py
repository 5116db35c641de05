import platform
import subprocess
import sys

import pytest
import torch

from nano_accel import accelerate
from nano_accel.kernels import native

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
import torch
from nano_accel import accelerate

def places(model):
    tensors = [torch.empty(1 << 18) for _ in range(60)]
    before = {tensor.data_ptr() for tensor in tensors}
    tensors[1:-1:2] = [None] * 29
    tensors[1:-1:2] = [torch.ones(1 << 18) for _ in range(29)]
    return tensors, sum(tensor.data_ptr() not in before for tensor in tensors)

tensors, elsewhere = accelerate(places)(torch.nn.Linear(100, 100))
assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
assert tensors[1].resize_(1 << 19)[: 1 << 18].sum() == 1 << 18
print(elsewhere)
"""


@pytest.mark.skipif(not native.compiler(cpp=True), reason="there is no C++ compiler")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch may not use malloc")
def test_a_new_tensor_fills_the_hole_that_one_of_its_size_has_left():
    assert int(subprocess.check_output([sys.executable, "-c", HOLES])) < 5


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
