"""Loading the library, and what a call checks."""

import platform
import re
import shutil
import subprocess
import sys

import pytest
import torch

from nano_accel import ConfigError
from nano_accel.csrc import build
from nano_accel.system import cpus, native_library
from nano_accel.system.native_library import Library

needs_library = pytest.mark.usefixtures("kernels")


def test_with_a_compiler_the_library_is_there_and_up_to_date():
    """The kernels' tests skip without it, so this one must fail."""
    if not build.find_compiler():
        pytest.skip("there is no C compiler")
    assert native_library.why_missing() is None
    assert native_library.loaded().manifest["sources"] == build.sources_digest(), "run make install"


@needs_library
@pytest.mark.skipif(platform.machine() != "x86_64", reason="others have one variant")
def test_the_fastest_variant_that_the_cpu_has_is_taken():
    avx512 = ["avx512f", "avx512bw", "avx512dq", "avx512vl"]
    needs = {
        "baseline": [],
        "avx2": ["avx2", "fma"],
        "avx_vnni": ["avx_vnni"],
        "avx512": avx512,
        "avx512_vnni": [*avx512, "avx512_vnni"],
        "avx512_bf16": [*avx512, "avx512_bf16"],
    }
    library = Library(native_library.PATH)
    expected = [name for name in library.manifest["variants"] if all(map(cpus.has, needs[name]))]
    assert library.variants == expected
    assert library.variant == expected[-1]


@needs_library
def test_the_environment_can_name_a_variant(monkeypatch):
    slowest = native_library.loaded().variants[0]
    monkeypatch.setenv("NANO_ACCEL_VARIANT", slowest)
    assert native_library._load.__wrapped__().variant == slowest
    monkeypatch.setenv("NANO_ACCEL_VARIANT", "mmx")
    with pytest.raises(ConfigError, match=f"NANO_ACCEL_VARIANT is 'mmx'.* one of: {slowest}"):
        native_library._load.__wrapped__()


@needs_library
@pytest.mark.linux
def test_every_declared_kernel_is_in_every_variant():
    library = Library(native_library.PATH)
    for variant in library.manifest["variants"]:
        library.variant = variant
        for name in library.manifest["functions"]:
            library._bind(name)


@needs_library
@pytest.mark.parametrize("kept", [0, 40, 5000, -100_000, -1])
@pytest.mark.linux
def test_a_library_that_is_cut_short_is_not_loaded(kept, tmp_path, monkeypatch):
    (tmp_path / "cut.so").write_bytes(native_library.PATH.read_bytes()[:kept])
    monkeypatch.setattr(native_library, "PATH", tmp_path / "cut.so")
    assert native_library._load.__wrapped__() == f"{tmp_path / 'cut.so'} is damaged"


@needs_library
def test_arguments_are_checked_against_the_declaration():
    x = torch.ones(16)
    with pytest.raises(TypeError, match=r"percent_nonzero\(\) takes 2 .* but 3"):
        native_library.call("percent_nonzero", x, 16, 1)
    with pytest.raises(TypeError, match="values of percent_nonzero must be float32"):
        native_library.call("percent_nonzero", x.bfloat16(), 16)
    with pytest.raises(TypeError, match=r"GemmShape takes \(rows, depth, columns\)"):
        native_library.call("sparse_gemm_workspace", (1, 1))


@needs_library
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
def test_it_needs_only_a_c_library_as_old_as_pytorchs():
    """No C++, Python or torch, no OpenMP runtime of its own, and nothing of glibc after 2.28."""
    headers = subprocess.check_output(["objdump", "-p", native_library.PATH], text=True)
    needed = re.findall(r"NEEDED\s+(\S+)", headers)
    assert [name for name in needed if not name.startswith("ld-linux")] == ["libc.so.6"]
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28


FIRST_CALL = """
import sys, torch
from nano_accel import accelerate

started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
model, x = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()), torch.ones(256, 512)
fast = accelerate(lambda: model(x).sum().backward())
fast()
assert not started, started
assert "pointwise" in fast.report.operators
"""


@needs_library
def test_a_first_call_runs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True)


@pytest.mark.usefixtures("kernels")
def test_a_kernel_takes_the_thread_count_of_each_call(monkeypatch):
    x, asked = torch.ones(16), []
    for count in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda n=count: asked.append(n) or n)
        native_library.call("gelu", x, None, torch.empty(16), 16, False)
    assert asked == [1, 3]
