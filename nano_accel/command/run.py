"""`python -m nano_accel run [flags] script.py [arguments]`.

Scripts set `OMP_NUM_THREADS` and the like before they import torch. So nothing here imports it,
and the acceleration starts when the script has.
"""

from __future__ import annotations

import argparse
import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from nano_accel.errors import ConfigError

_SWITCHES = "use_ipex compile sync_batchnorm exact_random auto_lr split_batches shard_embeddings"
_VALUES = {
    "num_processes": "a number, or auto",
    "precision": "64, 32, 16, bf16, int16 or auto",
    "channels_last": "auto, true or false",
    "sparsity": "a fraction, a file, or JSON",
    "cpu_for_each_process": "JSON, such as [[0,1],[2,3]]",
    "distributed_backend": "subprocess, spawn, ray or k8s",
    "process_group_backend": "gloo or ccl",
    "timeout": "seconds",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, **options: Any) -> None:
        spellings = dict.fromkeys(f"--{each}" for each in (flag.replace("_", "-"), flag))
        parser.add_argument(*spellings, dest=flag, default=argparse.SUPPRESS, **options)

    parser.usage = "python -m nano_accel run [flags] (script.py | -m module) [arguments]"
    parser.description = "The flags are those of `accelerate`. The report goes to stderr."
    for flag, allowed in _VALUES.items():
        add(flag, type=_value, metavar="X", help=allowed)
    for flag in _SWITCHES.split():
        add(flag, action=argparse.BooleanOptionalAction)
    add("disable", type=lambda text: text.split(","), action="extend", help="names of passes")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER)


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def main(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    flags = {k: v for k, v in vars(given).items() if k not in ("command", "module", "script")}
    script = given.script[given.script[:1] == ["--"] and not given.module :]
    name, *arguments = [*(given.module or ()), *script] or parser.error("name a script to run")
    try:
        module, code = (_of_module if given.module else _of_script)(parser, name)
    except SyntaxError as error:
        _fail(error, None)
    sys.argv = [module.__file__ if given.module else name, *arguments]
    sys.modules["__main__"], owner = module, os.getpid()
    reports: list[object] = []

    def start() -> None:
        from nano_accel.api import accelerate

        try:
            reports.append(stack.enter_context(accelerate(**flags)))
        except ConfigError as error:
            reports.append(f"{parser.prog}: {error}")
            sys.exit(2)

    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_AfterImport("torch", start))
            exec(code, vars(module))
    except Exception as error:
        _fail(error, error.__traceback__ and error.__traceback__.tb_next)
    finally:
        if os.getpid() == owner:  # and not one that the script has forked
            print(*reports or ["nano_accel: the script did not import torch."], file=sys.__stderr__)


def _fail(error: Exception, frames: types.TracebackType | None) -> NoReturn:
    """As Python would, with only the script's own frames."""
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.exit(1)


def _of_script(parser: argparse.ArgumentParser, name: str) -> tuple[Any, types.CodeType]:
    path = os.path.abspath(name)
    if os.path.isdir(path):
        path = os.path.join(path, "__main__.py")
    if not os.path.isfile(path):
        parser.error(f"there is no file {name!r}. To run a module, put -m before its name")
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    return _main_module(__file__=path, __loader__=loader), code


def _of_module(parser: argparse.ArgumentParser, name: str) -> tuple[Any, types.CodeType]:
    spec: Any = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        parser.error(f"there is no module {name!r} that can be run. Check its name")
    names = {"__file__": spec.origin, "__loader__": spec.loader, "__package__": spec.parent}
    return _main_module(__spec__=spec, **names), spec.loader.get_code(spec.name)


def _main_module(**names: Any) -> types.ModuleType:
    module = types.ModuleType("__main__")
    vars(module).update(names, __builtins__=builtins, __cached__=None)
    return module


class _AfterImport(importlib.abc.MetaPathFinder):
    """Inside the block, calls `then` once the module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def __enter__(self) -> None:
        if self._name in sys.modules:
            return self._then()
        return sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        others = (finder for finder in sys.meta_path if finder is not self and name == self._name)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            loader: Any = spec.loader

            def execute(module: types.ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.__exit__()
                self._then()

            loader.exec_module = execute
        return spec
