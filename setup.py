"""Builds the native library with the package. The rest of the packaging is in setup.cfg."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path("nano_accel/csrc/build.py")


class BuildLibrary(build_ext):
    """It is a plain shared library, which knows nothing of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(BUILD["library_name"]()))

    def build_extension(self, ext: Extension) -> None:
        BUILD["install"](Path(self.get_ext_fullpath(ext.name)))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    # Optional, so that it may be missing where there is no compiler. A compile error still fails.
    ext_modules=[Extension("nano_accel.csrc.libnano_accel", sources=[], optional=True)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
