"""Finds out whether IPEX can be imported, and imports it without its changes to torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import io
import logging
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from nano_accel.graph import barriers
from nano_accel.system import cpus, random_state

NAME = "intel_extension_for_pytorch"


def obstacle() -> str | None:
    """Why IPEX can't run here. Its own checks end the process, so these come before the import."""
    version = _version()
    if version is None:
        return "IPEX is not installed"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return f"IPEX {version} does not match torch {torch.__version__}"
    if not cpus.has("avx2"):
        return "IPEX needs an x86 CPU with AVX2, which this one is not"
    return None if NAME in sys.modules else _failed_import(version)


def has_bf16() -> bool:
    return cpus.has("avx_ne_convert") or all(map(cpus.has, ("avx512bw", "avx512vl", "avx512dq")))


def package() -> Any:
    """IPEX itself, once `obstacle` has found none."""
    return sys.modules[NAME]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """IPEX logs, warns and prints about features that we don't use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _version() -> str | None:
    if NAME in sys.modules:
        return getattr(sys.modules[NAME], "__version__", None)
    try:
        return importlib.metadata.version(NAME)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache  # a second import of a half-loaded library could crash
def _failed_import(version: str) -> str | None:
    try:
        with _patches_undone(), random_state.kept(), quietly():
            ipex = importlib.import_module(NAME)
    except (Exception, SystemExit) as error:
        return f"importing IPEX {version} raised {type(error).__name__}: {str(error):.200}"
    for folder in getattr(ipex, "__path__", ()):
        barriers.trust(folder)  # or the process's later calls would go without the graph
    return None


@contextlib.contextmanager
def _patches_undone() -> Iterator[None]:
    """Its changes in Python. The kernels that it registers in C++ can't be taken back."""
    owners = (torch, torch.Tensor, torch.jit, torch.fx.Tracer, torch.cpu.amp, torch.backends.mkldnn)
    others = (torch.distributions.Distribution, logging.Logger)
    saved = [(owner, dict(vars(owner))) for owner in (*owners, *others)]
    logger_class, handlers = logging.getLoggerClass(), list(logging.root.handlers)
    try:
        yield
    finally:
        logging.setLoggerClass(logger_class)
        logging.root.handlers[:] = handlers  # or the user's own `basicConfig` would do nothing
        for owner, before in saved:
            for name, value in list(vars(owner).items()):
                if name in before and value is not before[name]:
                    setattr(owner, name, before[name])
                elif name not in before and _is_from_ipex(value):
                    delattr(owner, name)


def _is_from_ipex(value: Any) -> bool:
    is_code = callable(value) and not isinstance(value, types.ModuleType)
    return is_code and str(getattr(value, "__module__", "")).startswith(NAME)
