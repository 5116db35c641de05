"""Building the library, alone and with the package."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from nano_accel.csrc import build
from nano_accel.system.native_library import Library

COMPILER = build.find_compiler()
needs_compiler = pytest.mark.skipif(not COMPILER, reason="there is no C compiler")


@pytest.fixture
def clone(tmp_path):
    """The package, with one small kernel."""
    root, clone = build.SOURCES.parents[1], tmp_path / "clone"
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(root / "nano_accel", clone / "nano_accel", ignore=ignored)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / name, clone)
    for source in clone.glob("nano_accel/csrc/*/*.c"):
        if source.parent.name not in ("arch", "os") and source.name != "bernoulli.c":
            source.unlink()
    return clone


def run(clone, *words, **environment):
    given = {**os.environ, **environment}
    return subprocess.run(
        [sys.executable, *words], cwd=clone, env=given, capture_output=True, text=True
    )


def wheel(clone, **environment):
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return run(clone, "-c", script, **environment)


def library_files(clone):
    (built,) = clone.glob("dist/*-py3-none-linux_*.whl")
    return [
        name for name in zipfile.ZipFile(built).namelist() if name.endswith((".so", ".c", ".h"))
    ]


@needs_compiler
def test_one_wheel_holds_the_library_for_any_python(clone):
    assert wheel(clone).returncode == 0
    assert library_files(clone) == ["nano_accel/csrc/libnano_accel.so"]


def test_without_a_compiler_the_package_still_builds_but_make_wheel_does_not(clone):
    assert wheel(clone, CC="no-such-compiler").returncode == 0
    assert library_files(clone) == []
    refused = run(clone, "nano_accel/csrc/build.py", "--required", CC="false")
    assert refused.returncode
    assert "Install GCC or Clang" in refused.stderr


@needs_compiler
def test_a_compile_error_fails_the_install(clone):
    (clone / "nano_accel/csrc/pointwise/bernoulli.c").write_text("#error a slip\n")
    failed = wheel(clone)
    assert failed.returncode
    assert "a slip" in failed.stderr
    assert "CC=false" in failed.stderr


@needs_compiler
def test_a_change_rebuilds_only_what_includes_it_and_gives_a_new_version(clone, tmp_path):
    def built(name):
        assert run(clone, "nano_accel/csrc/build.py").returncode == 0
        library = Library((clone / "nano_accel/csrc/libnano_accel.so").rename(tmp_path / name))
        return library.version, {file.name for file in clone.glob("build/native/*")}

    version, objects = built("first.so")
    with (clone / "nano_accel/csrc/arch/threads.h").open("a") as header:
        header.write("// changed\n")
    new_version, new_objects = built("second.so")
    assert new_version != version
    assert [name.split("-")[0] for name in new_objects - objects] == ["threads"]
