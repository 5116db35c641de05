"""Every operator: the `OPERATORS` of each file in this folder."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from nano_accel.ops.candidates import Operator


def operators() -> list[Operator]:
    files = pkgutil.iter_modules([str(Path(__file__).parent)])
    modules = [importlib.import_module(f".{file.name}", __package__) for file in files]
    return [operator for module in modules for operator in getattr(module, "OPERATORS", ())]
