"""The process-wide state that a call inherits, read in the caller and set in each worker."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

Settings = dict[str, Any]


class ImportContext(NamedTuple):
    """What decides how modules are imported, and so is set before anything is unpickled."""

    environment: dict[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]
    recursion_limit: int

    @classmethod
    def here(cls) -> ImportContext:
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return cls(dict(os.environ), folder, path, list(sys.argv), sys.getrecursionlimit())

    def enter(self) -> None:
        set_environment(self.environment)
        if self.folder is not None:
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        sys.setrecursionlimit(self.recursion_limit)
        importlib.invalidate_caches()


def set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


class _Setting(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend, and those settings travel too
        return "highest"


def _safe_globals() -> list[Any]:
    """What `torch.load` may build, less PyTorch's own entries, which come with their modules."""
    allowed = torch.serialization.get_safe_globals()
    return [each for each in allowed if not getattr(each, "__module__", "").startswith("torch.")]


_ONEDNN = torch.backends.mkldnn
_SETTINGS = {
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "grad mode": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast": _Setting(
        functools.partial(torch.is_autocast_enabled, "cpu"),
        functools.partial(torch.set_autocast_enabled, "cpu"),
    ),
    "autocast dtype": _Setting(
        functools.partial(torch.get_autocast_dtype, "cpu"),
        functools.partial(torch.set_autocast_dtype, "cpu"),
    ),
    "autocast cache": _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    "deterministic": _Setting(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    "anomaly mode": _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
    ),
    "matmul precision": _Setting(_matmul_precision, torch.set_float32_matmul_precision),
    **{
        f"oneDNN {name} precision": _attribute(getattr(_ONEDNN, name), "fp32_precision")
        for name in ("matmul", "conv", "rnn")
        if hasattr(_ONEDNN, name)
    },
    "oneDNN": _attribute(_ONEDNN, "enabled"),
    "oneDNN deterministic": _attribute(_ONEDNN, "deterministic"),
    "flash attention": _Setting(
        torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp
    ),
    "attention fast path": _Setting(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    ),
    "flush denormals": _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "safe globals": _Setting(_safe_globals, torch.serialization.add_safe_globals),
    "next hook id": _attribute(RemovableHandle, "next_id"),
    "start method": _Setting(
        functools.partial(multiprocessing.get_start_method, allow_none=True),
        functools.partial(multiprocessing.set_start_method, force=True),
    ),
}


def settings() -> Settings:
    found = {name: setting.get() for name, setting in _SETTINGS.items()}
    return {**found, "inference mode": torch.is_inference_mode_enabled()}


@contextlib.contextmanager
def applied(wanted: Settings) -> Iterator[None]:
    """Runs a block with the caller's settings. Whatever the block sets is undone as well."""
    before = settings()
    try:
        with torch.inference_mode(wanted["inference mode"]):
            _put(wanted)
            yield
    finally:
        _put(before)
        torch.clear_autocast_cache()


def _put(wanted: Settings) -> None:
    for name, setting in _SETTINGS.items():
        if setting.get() != wanted[name]:  # some of the setters import a great deal
            setting.put(wanted[name])
