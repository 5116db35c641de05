"""No kernel touches memory that is not its own, or does what C leaves undefined."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nano_accel.csrc import build
from nano_accel.system import native_library

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
VARIANTS = native_library.loaded().variants if native_library.loaded() else []
# At -O2 the instrumented kernels take several times as long to compile.
FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow"]
FLAGS += ["-fno-sanitize-recover=all"]
# GCC fuses a product and a sum only from -O2 on, which these bounds count on.
WITHOUT_BOUNDS = ["-m", "not slow", "-k", "not rounds_at_most"]
# Some kernels are called only by the graph, or for a sharded table.
ODD_SHAPES = ["tests/ops", "tests/graph/test_rewrites.py", "tests/graph/test_skipped_rows.py"]
ODD_SHAPES += ["tests/capture/test_habits.py", "tests/capture/test_zoo_in_plans.py"]
ODD_SHAPES += ["tests/distributed/ddp/embeddings/test_idle_rows.py::test_flags_change_no_bit"]
# Bad calls of the kernel that sums a matrix's columns, and what a sanitizer must say of them.
FAULTS = {
    "a short input": ("'bias_gradient', ones(63, 64), ones(64), 64, 64, False", "READ of size"),
    "a short output": ("'bias_gradient', ones(64, 64), ones(48), 64, 64, False", "WRITE of size"),
    "an overflow": ("'bias_gradient_workspace', 1 << 62", "signed integer overflow"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, kernels):
    """Runs Python with the sanitized library. Its first finding ends the process."""
    # Python has no C++ runtime, and AddressSanitizer must find one to pass exceptions on to.
    asking = (["cc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    try:
        runtimes = [subprocess.check_output(words, text=True).strip() for words in asking]
    except FileNotFoundError:
        pytest.skip("needs GCC")
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("needs GCC's libasan and libstdc++")
    path = tmp_path_factory.mktemp("sanitized") / native_library.PATH.name
    build.build(["cc"], path, flags=FLAGS)
    settings = {
        "SANITIZED_LIBRARY": str(path),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees all that it has
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONPATH": os.pathsep.join(map(str, (HERE, ROOT))),
    }

    def python(variant, *arguments):
        variables = os.environ | settings | {native_library.VARIANT_VARIABLE: variant}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([sys.executable, *arguments], env=variables, cwd=ROOT, **output)

    return python


def kernels_left_out_by(run, variant, *tests):
    """The tests must pass. Gives the names of the kernels that they did not run."""
    # Captured output would be lost with the process, and the sanitizer's report with it.
    options = "-p", "sanitized", "-p", "no:cacheprovider", "--capture=no", "--timeout=900", "-q"
    done = run(variant, "-m", "pytest", *options, *WITHOUT_BOUNDS, *tests)
    assert done.returncode == 0, done.stdout[-8000:]
    return set(re.search("kernels that did not run:(.*)", done.stdout)[1].split())


@pytest.fixture(scope="module")
def left_out_by_the_cases(run):
    """That file takes each variant in turn itself."""
    return kernels_left_out_by(run, VARIANTS[-1], "tests/csrc/test_variants.py")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kernel_runs_and_is_clean(run, left_out_by_the_cases, variant):
    never_run = left_out_by_the_cases & kernels_left_out_by(run, variant, *ODD_SHAPES)
    assert never_run == set()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_planted_fault_is_caught(run, variant, fault):
    arguments, report = FAULTS[fault]
    script = "from torch import ones, set_num_threads; from sanitized import native_library; "
    script += f"set_num_threads(2); native_library.call({arguments})"
    done = run(variant, "-c", script)
    assert done.returncode != 0
    assert report in done.stdout, done.stdout
    assert "bias_gradient" in done.stdout
