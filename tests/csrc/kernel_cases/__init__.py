"""One exercise of each kernel, on shapes with every kind of edge: a file for each folder of csrc.

Each takes a dtype, and yields pairs of our result and PyTorch's in float32.
"""

import importlib
import pkgutil

_FILES = [importlib.import_module(f".{f.name}", __name__) for f in pkgutil.iter_modules(__path__)]
CASES = {name: case for file in _FILES for name, case in getattr(file, "CASES", {}).items()}
FLOAT32_ONLY = [name for file in _FILES for name in getattr(file, "FLOAT32_ONLY", ())]
