import platform
import subprocess
import sys

import pytest

from nano_accel import accelerate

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
