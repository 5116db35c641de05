"""Loads the native library, and calls its functions with the types that csrc/api declares."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib.resources
import json
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from nano_accel.errors import ConfigError
from nano_accel.system import torch_private

PATH = Path(str(importlib.resources.files("nano_accel") / "csrc" / "libnano_accel.so"))
VARIANT_VARIABLE = "NANO_ACCEL_VARIANT"

_SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "long": ctypes.c_long,
    "double": ctypes.c_double,
    "const char *": ctypes.c_char_p,
}
_OPENMP = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
# The magic number of an ELF64 file, and its e_shoff, e_shentsize and e_shnum.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")

T = TypeVar("T")
Convert = Callable[[Any], Any]

_has_warned = False


class Library:
    """One variant of the library's kernels."""

    def __init__(self, path: Path, variant: str | None = None) -> None:
        """Takes the fastest variant unless told otherwise. OSError if the file can't be used."""
        self.path = path
        self._functions: dict[str, Callable[..., Any]] = {}
        self.manifest = json.loads(self._open())
        self.version: str = self.manifest["version"]
        supports = self._bind("cpu_supports")
        # Those that this CPU can run, from the slowest to the fastest.
        self.variants = [name for name in self.manifest["variants"] if supports(name.encode())]
        self.variant = variant or self.variants[-1]
        if self.variant not in self.variants:
            raise ConfigError(
                f"{VARIANT_VARIABLE} is {variant!r}, which this CPU or this build does not have. "
                f"Unset it, or set it to one of: {', '.join(self.variants)}."
            )
        self._use_openmp()

    def call(self, name: str, *arguments: Any) -> Any:
        """Give a tensor for a pointer, and a tuple for a struct. `workspace` and `threads` are
        filled in."""
        function = self._functions.get(name)
        if function is None:
            function = self._functions[name] = self._bind(name)
        return function(*arguments)

    def _open(self) -> bytes:
        _check_whole(self.path)
        self._handle = ctypes.CDLL(str(self.path))
        return ctypes.CFUNCTYPE(ctypes.c_char_p)(("nano_manifest", self._handle))()

    def _use_openmp(self) -> None:
        """As PyTorch finds its runtime: a preloaded one comes before its own."""
        for scope in (None, str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")):
            runtime = ctypes.CDLL(scope)
            if all(hasattr(runtime, name) for name in _OPENMP):
                return self.call("use_openmp", *(getattr(runtime, name) for name in _OPENMP))
        raise OSError("this build of PyTorch has no OpenMP")

    def _bind(self, name: str) -> Callable[..., Any]:
        names = self._parameter_names(name)
        # The last two, where it has them.
        given = [each for each in names if each not in ("workspace", "threads")]
        function, size_of = self._typed(name), None
        if "workspace" in names:
            size_of = self._typed(f"{name}_workspace")
            wanted = self._parameter_names(f"{name}_workspace")
            places = [[*given, "threads"].index(each) for each in wanted]
        parameters = self.manifest["functions"][name]["parameters"]
        convert = self._converter_of_all(parameters[: len(given)], name)

        has_threads = "threads" in names

        def bound(*arguments: Any) -> Any:
            values = convert(arguments)
            if has_threads:
                values.append(torch.get_num_threads())
            if size_of is not None:
                workspace = self._workspace(size_of(*[values[place] for place in places]))
                values.insert(len(given), self._address(workspace))
            return function(*values)

        return bound

    def _parameter_names(self, function: str) -> list[str]:
        return [name for _, name in self.manifest["functions"][function]["parameters"]]

    def _typed(self, name: str) -> Callable[..., Any]:
        declared = self.manifest["functions"][name]
        suffix = f"_{self.manifest['variants'][self.variant]}" if declared["per_variant"] else ""
        types = [self._ctype(kind) for kind, _ in declared["parameters"]]
        return self._function(f"nano_{name}{suffix}", self._ctype(declared["result"]), types)

    def _function(self, symbol: str, result: Any, types: list[Any]) -> Callable[..., Any]:
        return ctypes.CFUNCTYPE(result, *types)((symbol, self._handle))

    def _ctype(self, kind: str) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind]
        if kind.endswith("*"):
            return ctypes.c_void_p
        fields = self.manifest["structs"][kind]
        return _structure(kind, tuple((name, self._ctype(each)) for each, name in fields))

    def _converter_of_all(self, variables: Sequence[Sequence[str]], owner: str) -> Convert:
        """For a function's arguments, or a struct's fields. ctypes converts the scalars."""
        converters = [
            (place, self._converter(kind, f"{name} of {owner}"))
            for place, (kind, name) in enumerate(variables)
            if kind not in _SCALARS
        ]

        def convert(given: Sequence[Any]) -> list[Any]:
            if len(given) != len(variables):
                expected = ", ".join(name for _, name in variables)
                raise TypeError(f"{owner} takes ({expected}), but got {len(given)} values")
            values = list(given)
            for place, converter in converters:
                values[place] = converter(values[place])
            return values

        return convert

    def _converter(self, kind: str, label: str) -> Convert:
        if not kind.endswith("*"):
            structure = self._ctype(kind)
            fields = self._converter_of_all(self.manifest["structs"][kind], kind)
            return lambda given: structure(*fields(given))
        is_read, is_float = kind.startswith("const "), kind.endswith("float *")

        def pointer(given: Any) -> Any:
            if not isinstance(given, Tensor):
                return given and self._address(given)
            if is_float and given.dtype is not torch.float32:
                raise TypeError(f"{label} must be float32, not {given.dtype}")
            return torch_private.address_to_read(given) if is_read else given.data_ptr()

        return pointer

    def _address(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return given.data_ptr()
        return given.buffer_info()[0] if isinstance(given, array.array) else given

    def _workspace(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")


@functools.cache
def _structure(name: str, fields: tuple[tuple[str, Any], ...]) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _check_whole(path: Path) -> None:
    """Loading a file that is cut short ends in SIGBUS. Its table of sections comes last."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    magic, table, entry_bytes, entries = _ELF_HEADER.unpack(header)
    if magic != b"\x7fELF" or path.stat().st_size < max(len(header), table + entry_bytes * entries):
        raise OSError(f"{path} is damaged")


@functools.cache
def _load() -> Library | str:
    try:
        return Library(PATH, os.environ.get(VARIANT_VARIABLE))
    except FileNotFoundError:
        return "nano_accel was installed without a C compiler"
    except OSError as error:
        return str(error)


def loaded() -> Library | None:
    """None if it is missing. PyTorch's kernels run then."""
    library = _load()
    return library if isinstance(library, Library) else None


class Meter:
    """One thread's time in our kernels, since its reader last reset it."""

    seconds = 0.0


class _Local(threading.local):
    def __init__(self) -> None:
        self.meter = Meter()


_local = _Local()


def metered(function: Callable[..., T]) -> Callable[..., T]:
    """For our kernels, and for another library's that we choose in place of PyTorch's."""

    def timed(*arguments: Any) -> T:
        started = time.perf_counter()
        result = function(*arguments)
        _local.meter.seconds += time.perf_counter() - started
        return result

    return timed


def meter() -> Meter:
    return _local.meter


@metered
def call(name: str, *arguments: Any) -> Any:
    library = _load()
    if isinstance(library, str):
        raise RuntimeError(why_missing())
    return library.call(name, *arguments)


def why_missing() -> str | None:
    library = _load()
    return f"the native library is missing ({library})" if isinstance(library, str) else None


def warn_once_if_missing(warn: Callable[[str], None]) -> None:
    global _has_warned
    if (reason := why_missing()) and not _has_warned:
        _has_warned = True
        warn(
            f"PyTorch's kernels run in place of ours, because {reason}. A step may take twice as "
            "long, and need more memory.\nInstall nano_accel again, from a wheel or with GCC "
            "or Clang on the PATH: give pip --force-reinstall --no-deps --no-cache-dir."
        )
