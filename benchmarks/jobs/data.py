"""The jobs' data, which nothing downloads.

The pictures are Fashion-MNIST (Zalando Research, MIT licence) in FASHION_MNIST_DIR, by default
where Debian's `dataset-fashion-mnist` puts it. The text is the Python standard library's source.
"""

from __future__ import annotations

import ast
import functools
import gzip
import importlib
import inspect
import os
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_DOCUMENTED = "argparse inspect logging statistics pathlib difflib tarfile mailbox"


def fashion_bytes(split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images (N, 28, 28) and labels as they are stored; `split` is "train" or "t10k"."""
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))

    def read(name: str, header: int) -> np.ndarray:
        raw = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return np.frombuffer(raw, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def fashion_mnist(split: str = "train") -> tuple[Tensor, Tensor]:
    """Normalised images (N, 1, 28, 28) and labels."""
    images, labels = map(torch.from_numpy, fashion_bytes(split))
    return images.view(-1, 1, 28, 28).float().div_(255).sub_(0.286).div_(0.353), labels.long()


@functools.cache
def library_source() -> bytes:
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    return b"".join(file.read_bytes() for file in files)


def docstrings() -> list[list[str]]:
    """Those of 16 words or more in eight modules, as lists of words."""
    found = []
    for name in _DOCUMENTED.split():
        for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(name)))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found.append((ast.get_docstring(node) or "").split())
    return [words for words in found if len(words) >= 16]
