"""Loads the native library, and calls its functions with the types that csrc/api declares."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import importlib.resources
import json
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nano_accel.errors import ConfigError
from nano_accel.system import operating_system, torch_private
from nano_accel.system.patching import patched

PATH = Path(str(importlib.resources.files("nano_accel") / "csrc" / operating_system.OUR_LIBRARY))
VARIANT_VARIABLE = "NANO_ACCEL_VARIANT"

_SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
    "const char *": ctypes.c_char_p,
}
_FORMATS = {"bool": "?", "double": "d"}
_LARGEST_KEPT = 2 << 20
# As `OpenMp` in csrc/api/arch.h.
_OPENMP = (
    *("GOMP_parallel", "__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_global_thread_num"),
    *("omp_get_thread_num", "omp_get_num_threads"),
)
# The magic number of an ELF64 file, and its e_shoff, e_shentsize and e_shnum.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")

T = TypeVar("T")
Convert = Callable[[Any], Any]
# It takes what makes the call, and then a kernel's name and arguments.
Interceptor = Callable[..., Any]

_has_warned = False


class Layout(NamedTuple):
    """How a kernel's thunk takes its arguments. See csrc/api/plan.h."""

    # The first four words of a `KernelCall`.
    functions: tuple[int, ...]
    size: int
    # The offset, the C type and the `struct` format of each value, with the structs taken apart.
    fields: list[tuple[int, str, str]]
    result: str


class Library:
    """One variant of the library's kernels."""

    def __init__(self, path: Path, variant: str | None = None) -> None:
        """Takes the fastest variant unless told otherwise. OSError if the file can't be used."""
        self.path = path
        self._functions: dict[str, Callable[..., Any]] = {}
        self._layouts: dict[str, Layout] = {}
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

    def layout(self, name: str) -> Layout:
        if name not in self._layouts:
            declared, functions = self.manifest["functions"][name], list[int]()
            for each in (name, f"{name}_workspace"):
                if each in self.manifest["functions"]:
                    pair: Any = getattr(self._handle, f"nano_thunk_{each}"), self._typed(each)
                    functions += [ctypes.cast(own, ctypes.c_void_p).value or 0 for own in pair]
            given = self._given(name)
            whole = _structure(name, tuple((each, self._ctype(kind)) for kind, each in given))
            self._layouts[name] = Layout(
                (*functions, 0, 0)[:4],
                ctypes.sizeof(whole),
                [*self._fields(whole, given, 0)],
                declared["result"],
            )
        return self._layouts[name]

    def _fields(self, whole: Any, listing: Any, start: int) -> Iterator[tuple[int, str, str]]:
        for kind, name in listing:
            offset = start + getattr(whole, name).offset
            if kind in self.manifest["structs"]:
                yield from self._fields(self._ctype(kind), self.manifest["structs"][kind], offset)
            else:
                yield offset, kind, _FORMATS.get(kind, "q")

    def _given(self, name: str) -> list[tuple[str, str]]:
        parameters = self.manifest["functions"][name]["parameters"]
        return [(kind, each) for kind, each in parameters if each not in ("workspace", "threads")]

    def _open(self) -> bytes:
        _check_whole(self.path)
        self._handle = ctypes.CDLL(str(self.path))
        return ctypes.CFUNCTYPE(ctypes.c_char_p)(("nano_manifest", self._handle))()

    def _use_openmp(self) -> None:
        if not any((functions := [*map(pytorchs_function, _OPENMP)])[:2]):
            raise OSError("this build of PyTorch has no OpenMP")
        self.call("use_openmp", functions)

    def _bind(self, name: str) -> Callable[..., Any]:
        """Writes a function for this one kernel. Walking its types on each call takes longer than
        a small kernel does."""
        given = self._given(name)
        scope = {"library": self, "kernel": self._typed(name), "torch": torch, "Tensor": Tensor}
        scope |= {"address": Tensor.data_ptr, "is_shared": torch_private.is_copy_on_write}
        scope["float32"] = torch.float32
        lines = [f"def {name}({', '.join(each for _, each in given)}):"]
        for kind, each in given:
            lines += self._converting(kind, each, f"{each} of {name}", scope)
        names = self._parameter_names(name)
        if "threads" in names:
            lines.append("threads = torch.get_num_threads()")
        if "workspace" in names:
            scope["size_of"] = self._typed(f"{name}_workspace")
            wanted = ", ".join(
                f"c_{n}" if n != "threads" else n
                for n in self._parameter_names(f"{name}_workspace")
            )
            lines += (
                f"workspace = library.workspace(size_of({wanted}))",
                "c_workspace = address(workspace)",
            )
        lines.append(
            f"return kernel({', '.join(f'c_{n}' if n != 'threads' else n for n in names)})"
        )
        exec("\n    ".join(lines), scope)
        return scope[name]  # type: ignore[return-value]

    def _converting(self, kind: str, name: str, label: str, scope: dict[str, Any]) -> list[str]:
        """The lines that make `c_<name>` of `name`, which keeps its tensors alive meanwhile."""
        if kind in _SCALARS:
            return [f"c_{name} = {name}"]
        if kind.endswith("*"):
            scope[f"to_{name}"] = self._pointer(kind, label)
            # The usual case in place, since a call of `_pointer`'s function takes twice as long.
            checks = [f"type({name}) is Tensor"]
            checks += [f"{name}.dtype is float32"] * kind.endswith("float *")
            checks += [f"not is_shared({name})"] * kind.startswith("const ")
            other = f"None if {name} is None else to_{name}({name})"
            return [f"c_{name} = address({name}) if {' and '.join(checks)} else {other}"]
        fields = [(each, f"{name}_{field}") for each, field in self.manifest["structs"][kind]]
        scope[kind], scope["refuse"] = self._ctype(kind), self._refuse
        lines = [
            f"if len({name}) != {len(fields)}: refuse({kind!r}, {name})",
            f"{''.join(f'{own}, ' for _, own in fields)}= {name}",
        ]
        for each, own in fields:
            lines += self._converting(each, own, f"{own.removeprefix(f'{name}_')} of {kind}", scope)
        return [*lines, f"c_{name} = {kind}({', '.join(f'c_{own}' for _, own in fields)})"]

    def _refuse(self, kind: str, given: Sequence[Any]) -> None:
        expected = ", ".join(name for _, name in self.manifest["structs"][kind])
        raise TypeError(f"{kind} takes ({expected}), but got {len(given)} values")

    def _parameter_names(self, function: str) -> list[str]:
        return [name for _, name in self.manifest["functions"][function]["parameters"]]

    def _typed(self, name: str) -> Callable[..., Any]:
        declared = self.manifest["functions"][name]
        suffix = f"_{self.manifest['variants'][self.variant]}" if declared["per_variant"] else ""
        types = [self._ctype(kind) for kind, _ in declared["parameters"]]
        symbol = self.manifest["aliases"].get(f"nano_{name}{suffix}", f"nano_{name}{suffix}")
        return self._function(symbol, self._ctype(declared["result"]), types)

    def _function(self, symbol: str, result: Any, types: list[Any]) -> Callable[..., Any]:
        return ctypes.CFUNCTYPE(result, *types)((symbol, self._handle))

    def _ctype(self, kind: str) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind]
        if kind.endswith("*"):
            return ctypes.c_void_p
        fields = self.manifest["structs"][kind]
        return _structure(kind, tuple((name, self._ctype(each)) for each, name in fields))

    def _pointer(self, kind: str, label: str) -> Convert:
        is_read, is_float = kind.startswith("const "), kind.endswith("float *")

        is_shared, address = torch_private.is_copy_on_write, Tensor.data_ptr

        def pointer(given: Any) -> Any:
            if not isinstance(given, Tensor):
                return self._address(given)
            if is_float and given.dtype is not torch.float32:
                raise TypeError(f"{label} must be float32, not {given.dtype}")
            if is_read and is_shared(given):
                return torch_private.address_to_read(given)
            return address(given)

        return pointer

    def _address(self, given: Any) -> Any:
        return given.buffer_info()[0] if type(given) is array.array else given

    def workspace(self, size: int) -> Tensor:
        """A thread keeps a small one, which then stays in its caches."""
        if size > _LARGEST_KEPT:
            return torch_private.empty_strided((size,), (1,), torch.uint8)
        if _local.workspace is None:
            _local.workspace = torch_private.empty_strided((_LARGEST_KEPT,), (1,), torch.uint8)
        return _local.workspace


@functools.cache
def pytorchs_function(name: str) -> int | None:
    """Its address, as PyTorch finds it: a preloaded library comes before its own."""
    own = str(Path(torch.__file__).parent / "lib" / operating_system.PYTORCHS_LIBRARY)
    for scope in (None, own) if operating_system.IS_LINUX else (own,):
        if found := getattr(ctypes.CDLL(scope), name, None):
            return ctypes.cast(found, ctypes.c_void_p).value
    return None


@functools.cache
def _structure(name: str, fields: tuple[tuple[str, Any], ...]) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _check_whole(path: Path) -> None:
    """On Linux, loading a file that is cut short ends in SIGBUS. Its sections' table comes last."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    if not operating_system.IS_LINUX:
        return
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

    def __init__(self) -> None:
        self.seconds = 0.0
        # And in those that PyTorch has called in place of its BLAS, which add to this themselves.
        self.in_blas = array.array("d", [0])


class _Local(threading.local):
    def __init__(self) -> None:
        self.meter = Meter()
        self.workspace: Tensor | None = None
        self.interceptor: Interceptor | None = None


_local = _Local()


def metered(function: Callable[..., T]) -> Callable[..., T]:
    """For another library's kernel that we choose in place of PyTorch's."""

    def timed(*arguments: Any) -> T:
        started = time.perf_counter()
        result = function(*arguments)
        _local.meter.seconds += time.perf_counter() - started
        return result

    return timed


def meter() -> Meter:
    return _local.meter


def intercepted(interceptor: Interceptor | None) -> contextlib.AbstractContextManager[None]:
    """Inside, it gets each of this thread's calls."""
    return patched(_local, "interceptor", interceptor)


def call(name: str, *arguments: Any) -> Any:
    library = _load()
    if type(library) is str:
        raise RuntimeError(why_missing())
    started = time.perf_counter()
    if _local.interceptor is None:
        result = library.call(name, *arguments)  # type: ignore[union-attr]
    else:
        result = _local.interceptor(library.call, name, *arguments)  # type: ignore[union-attr]
    _local.meter.seconds += time.perf_counter() - started
    return result


def bound(name: str, table: array.array[int], is_brief: bool) -> Callable[[], int]:
    """A kernel of one table, which is called so often that converting that would show.

    A brief one keeps the GIL, since handing it over would take longer than the kernel does.
    """
    kernel = _untyped(required(), name, is_brief)
    return functools.partial(kernel, ctypes.byref(ctypes.c_int64.from_buffer(table)))


@functools.lru_cache(maxsize=16)
def _untyped(library: Library, name: str, keeps_gil: bool) -> Callable[..., int]:
    prototype = (ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE)(ctypes.c_int64)
    return ctypes.cast(library._typed(name), prototype)  # type: ignore[arg-type]


def address_of(table: array.array[Any]) -> int:
    """For a table that another one points to."""
    return required()._address(table)


def required() -> Library:
    if (library := loaded()) is None:
        raise RuntimeError(why_missing())
    return library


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
