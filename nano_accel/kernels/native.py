"""Builds the C kernels for this CPU on first use. Without a compiler PyTorch's own run instead."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nano_accel import torch_private
from nano_accel.tuning import cache

_SOURCES = Path(__file__).parent
_THIS_CPU = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_FLAGS = ("-O2", _THIS_CPU, "-ffp-contract=fast", "-fopenmp", "-fPIC")
_BUILD_SECONDS = 120
_WORDS = {int, bool, float, bytes, type(None)}

DTYPES = (torch.float32, torch.bfloat16)
# The kernels read this many channels at a time.
CHANNELS = 16


def compiler(cpp: bool = False) -> str | None:
    names = ("c++", "g++", "clang++") if cpp else ("cc", "gcc", "clang")
    return next(filter(None, map(shutil.which, names)), None)


@functools.cache
def library(name: str) -> ctypes.CDLL | None:
    (source,) = _SOURCES.glob(f"{name}.c*")
    text = b"".join(file.read_bytes() for file in (source, *sorted(_SOURCES.glob("*.h"))))
    digest = hashlib.sha256(text + repr(_FLAGS).encode()).hexdigest()[:16]
    folder = cache.folder()
    built = folder and folder / f".{name}-{digest}.so"
    try:
        if built and built.exists():
            return ctypes.CDLL(str(built))
    except OSError:
        pass  # damaged, so it is built again
    try:
        with tempfile.TemporaryDirectory(prefix=".building-", dir=folder) as drafts:
            draft = _build(source, Path(drafts))
            loaded = ctypes.CDLL(str(draft))
            if built:
                os.replace(draft, built)
            return loaded
    except (OSError, subprocess.SubprocessError):
        return None


def build_together(names: Iterable[str]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(library, names))


def _build(source: Path, folder: Path) -> Path:
    unlinked, linked = folder / "kernels.o", folder / "kernels.so"
    cpp, home = source.suffix == ".cpp", Path(torch.__file__).parent
    headers = ("-std=c++20", f"-I{home / 'include'}") if cpp else ()
    libraries = (f"-L{home / 'lib'}", "-lc10") if cpp else ("-lm",)
    # Not linked against OpenMP: it must use PyTorch's threads, and not start a second pool.
    for words in (
        (*_FLAGS, *headers, "-c", source, "-o", unlinked),
        ("-shared", unlinked, *libraries, "-o", linked),
    ):
        subprocess.run(
            [compiler(cpp) or "cc", *words],
            check=True,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_BUILD_SECONDS,
        )
    return linked


def call(name: str, function: str, *arguments: Any) -> int:
    """A kernel takes pointers, longs and doubles, and the thread count last. Some give an int."""
    words = [each if type(each) in _WORDS else each.data_ptr() for each in arguments]
    kernel = getattr(library(name), function)
    if kernel.argtypes is None:
        kinds = (ctypes.c_double if type(word) is float else ctypes.c_void_p for word in words)
        kernel.argtypes = [*kinds, ctypes.c_long]
    return kernel(*words, torch.get_num_threads())


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def as_floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16


def is_image(tensor: Tensor) -> bool:
    """Whether the kernels can read it as it is."""
    return (
        tensor.dim() == 4
        and tensor.dtype in DTYPES
        and tensor.shape[1] % CHANNELS == 0
        and tensor.shape[2:] != (1, 1)  # that would be NCHW too, and our result would not
        and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def as_image(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous(memory_format=torch.channels_last)


def new_image(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="cpu", memory_format=torch.channels_last)


def can_take(gradient: Tensor) -> bool:
    """Not where the backward is differentiated or observed, or is given a batch of gradients."""
    is_seen = torch.is_grad_enabled() or torch_private.is_observed()
    return not is_seen and torch_private.has_memory(gradient)
