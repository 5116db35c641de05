"""Tells the user's own code from libraries, and finds the globals that it names."""

from __future__ import annotations

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

Namespace = dict[str, Any]

# The folder of nano_accel itself.
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = (sysconfig.get_paths()["stdlib"] + os.sep, PACKAGE)
_BENEATH = {"nano_accel", "torch", "contextlib", "functools"}
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


@functools.lru_cache(maxsize=8192)
def is_user_file(path: str) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return not installed and not path.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def is_user_namespace(namespace: Namespace) -> bool:
    """Whether these are the globals of a script, a notebook or a module that is not installed."""
    if namespace.get("__name__") == "__main__":
        return True
    path = namespace.get("__file__")
    if isinstance(path, str):
        return path.endswith(".py") and is_user_file(path)
    spec = namespace.get("__spec__")
    if spec is None:
        return not str(namespace.get("__name__")).startswith("torch.")
    return any(is_user_file(folder) for folder in spec.submodule_search_locations or ())


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is not None and is_user_namespace(vars(module))


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that `code` and the functions inside it name, and all the names they use."""
    as_globals = [i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_OPERATIONS]
    every = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            as_globals += names_in(constant)[0]
            every += names_in(constant)[1]
    return tuple(dict.fromkeys(as_globals)), tuple(dict.fromkeys(every))


def named_globals(function: types.FunctionType) -> Iterator[tuple[Namespace, tuple[str, ...]]]:
    """Each namespace that a user's function uses by name, with the names it may use there.

    That is its own globals, and the user's modules that it reads as `settings.rate`.
    A name need not be bound yet.
    """
    if not is_user_namespace(function.__globals__):
        return
    as_globals, every = names_in(function.__code__)
    as_globals, every = (tuple(n for n in ns if n[:2] != "__") for ns in (as_globals, every))
    yield function.__globals__, as_globals
    values = [function.__globals__.get(name) for name in as_globals]
    values += [sys.modules.get(name) for name in every]  # imported inside the function
    seen = set()
    for value in values:
        if isinstance(value, types.ModuleType) and value not in seen:
            seen.add(value)
            if is_user_namespace(vars(value)):
                yield vars(value), every
                values += [vars(value).get(name) for name in every]


def calling_line() -> str:
    """The innermost line that is neither ours, PyTorch's nor Python's. It may be a library's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BENEATH:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def current_line() -> str:
    """The innermost line of the user's code on this thread's stack."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return ""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
