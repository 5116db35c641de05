"""Every kernel gives PyTorch's result: in each variant, from each compiler, and on ARM."""

import array
import os
import platform
import shutil

import emulated
import pytest
import torch
from kernel_cases import CASES, FLOAT32_ONLY
from threads import using
from torch.testing import assert_close

from nano_accel.autotune import contention
from nano_accel.csrc import build
from nano_accel.ops import step_table
from nano_accel.system import native_library, torch_private
from nano_accel.system.native_library import Library

VARIANTS = native_library.loaded().variants if native_library.loaded() else []
# The compiler, its flags, and the tools that the build needs.
OTHER_BUILDS = {
    "clang": ("clang", [], ["clang"]),
    "aarch64": (emulated.COMPILER, [], [emulated.COMPILER, emulated.EMULATOR]),
    "16 lanes": ("cc", ["-DLANES=16"], ["cc"]),
}
SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]
LIBRARIES = [
    *(pytest.param(("installed", variant), id=variant) for variant in VARIANTS),
    *(pytest.param(("clang", each), id=f"clang-{each}", marks=SLOW) for each in VARIANTS),
    pytest.param(("aarch64", "neon"), id="aarch64", marks=SLOW),
]
if platform.machine() == "x86_64" and "avx512" not in VARIANTS:
    LIBRARIES.append(pytest.param(("16 lanes", "baseline"), id="16 lanes", marks=SLOW))
ERRORS = {torch.float32: 2e-5, torch.bfloat16: 4e-2}
GUARD_BYTES = 4096


@pytest.fixture(scope="module", params=LIBRARIES)
def built(request, tmp_path_factory):
    (name, variant), path = request.param, native_library.PATH
    if name in OTHER_BUILDS:
        compiler, flags, tools = OTHER_BUILDS[name]
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            pytest.skip(f"needs {' and '.join(missing)}: see docs/development.md")
        path = tmp_path_factory.mktemp("library") / path.name
        # Clang must compile every variant, also those that can't run here.
        build.build([compiler], path, flags=flags, only=[variant] if flags else ())
    if name == "aarch64":
        library = emulated.Emulated(path)
        request.addfinalizer(library.close)
        return library
    return Library(path, variant)


@pytest.fixture
def library(built, monkeypatch):
    """In force, with workspaces that start as NaN and must not be overrun."""
    guards = []

    def workspace(size):
        memory = torch.full((size + GUARD_BYTES,), 255, dtype=torch.uint8)
        guards.append(memory[size:])
        return memory

    monkeypatch.setattr(native_library, "_load", lambda: built)
    monkeypatch.setattr(built, "workspace", workspace)
    if isinstance(built, emulated.Emulated):
        built.forget()
        for owner, name in (torch.Tensor, "data_ptr"), (torch_private, "storage_address"):
            address = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda x, get=address: built.note(x) or get(x))
    yield built
    assert all(guard.eq(255).all() for guard in guards)


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_gives_pytorchs_result(library, case):
    if isinstance(library, emulated.Emulated) and case.startswith("plan"):
        pytest.skip("a plan's tables point to this process's memory")
    for dtype, threads in [(torch.float32, 3), (torch.bfloat16, 2)][
        : 1 + (case not in FLOAT32_ONLY)
    ]:
        torch.manual_seed(0)
        with using(threads):
            for ours, theirs in CASES[case](dtype):
                limit = ERRORS[dtype] * max(theirs.abs().max().item(), 1)
                assert_close(ours.float(), theirs.float(), atol=limit, rtol=0)


def test_winograd_does_not_give_up_on_usual_images(library, monkeypatch):
    """PyTorch's convolution would then hide a fault."""
    results, call = [], library.call
    monkeypatch.setattr(library, "call", lambda *a: results.append(call(*a)) or results[-1])
    torch.manual_seed(0)
    list(CASES["Winograd"](torch.float32))
    assert sum(each is True for each in results) == 4


def test_adams_shards_add_up_to_its_whole_step(library):
    torch.manual_seed(0)
    start, options = torch.rand(4, 1003), (0.1, 0.9, 0.999, 1e-8, 0.01, True)
    states, step = [start.clone() for _ in range(3)], torch.zeros(())
    *ranks, whole = (step_table.of_rows([(*state, step)]).words for state in states)
    with using(2):
        library.call("adam_step", whole, 1, options)
        for rank, table in enumerate(ranks):
            progress, message = array.array("i", [0] * 4), torch.empty(1100, dtype=torch.uint8)
            while min(progress[::2]) < 1:
                library.call("adam_step_shard", table, 1, options, rank, 2, progress, message, 1100)
                library.call("adam_receive_shard", ranks[1 - rank], message, 1100)
    assert torch.equal(states[0][0], states[2][0])
    assert torch.equal(states[1][0], states[2][0])


def test_a_kernel_runs_on_pytorchs_threads_and_starts_none(library):
    if isinstance(library, emulated.Emulated):
        pytest.skip("it has threads of its own")
    x = torch.ones(1 << 22)
    with using(2):
        x.add_(1)
        before = contention._thread_times(os.getpid())
        # Each thread has a fixed share of this kernel.
        for _ in range(50):
            library.call("bias_gradient", x, torch.empty(64), len(x) // 64, 64, False)
        after = contention._thread_times(os.getpid())
    if not before:
        pytest.skip("Linux does not count each thread's time here")
    assert after.keys() <= before.keys()
    spent = sorted(each.ran for each in contention._since(before, after))
    assert spent[-2] > spent[-1] / 20
