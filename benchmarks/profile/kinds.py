"""Sorts operators, and Python's frames, into the parts of a profile."""

from __future__ import annotations

import re
import sysconfig
from pathlib import Path
from types import FrameType

import torch

import nano_accel

OUR_PYTHON = "our Python"
THEIR_PYTHON = "the user's and the libraries' Python"
AUTOGRAD = "autograd's engine"
VIEWS = "views and allocations"
MEMORY = "passes that only move memory"
MATMULS = "matmuls and convolutions"
FACTORIZATIONS = "factorizations and solves"
PARTS = (OUR_PYTHON, THEIR_PYTHON, AUTOGRAD, VIEWS, MEMORY, MATMULS, FACTORIZATIONS)

NATIVE = "native::"
_OPERATORS = (NATIVE, "aten::", "mkldnn::", "mkl::")
_PATTERNS = {
    MATMULS: r"mm_?$|mv$|matmul|gemm|(?<![a-z])linear|conv(?!ert)|attention|rnn_layer|lstm|gru"
    r"|winograd|im2col|direct_|depthwise|low_rank"
    r"|run_segment",  # a plan's products, with the pointwise programs between them
    FACTORIZATIONS: r"cholesky|(?<!re)solve|linalg_(lu|qr|svd|eig|inv)",
    VIEWS: r"^(_unsafe_)?(view|(as_strided|empty|expand|reshape|resize|resolve)\w*|view_as|t|alias"
    r"|transpose|permute|select|slice|narrow|split|chunk|unbind|(un)?squeeze|(un)?flatten|detach"
    r"|to|item|_local_scalar_dense|lift_fresh|result_type)_?$",
}

_TORCH = Path(torch.__file__).parent
_OURS = str(Path(nano_accel.__file__).parent) + "/"
# What a loop calls by itself. We may wrap these, but the time in them is not ours.
_TORCH_FOR_USERS = tuple(
    str(_TORCH / name) for name in ("nn", "optim", "distributions", "utils/data")
)
_PACKAGES, _STANDARD_LIBRARY = (sysconfig.get_path(name) for name in ("purelib", "stdlib"))


def of_operator(name: str) -> str | None:
    """None for an event that is no operator or kernel. What does no matmul is bound by memory."""
    if not name.startswith(_OPERATORS):
        return None
    short = name.partition("::")[2]
    return next((part for part, pattern in _PATTERNS.items() if re.search(pattern, short)), MEMORY)


def of_frame(frame: FrameType | None) -> str:
    """The standard library, generated code and torch's inner parts count for their caller."""
    while frame:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_engine_run_backward":
            return AUTOGRAD
        if file.startswith(_OURS):
            return OUR_PYTHON
        is_standard = file.startswith(_STANDARD_LIBRARY) and not file.startswith(_PACKAGES)
        is_inner = file.startswith(f"{_TORCH}/") and not file.startswith(_TORCH_FOR_USERS)
        if not (is_standard or is_inner or file.startswith("<")):
            break
        frame = frame.f_back
    return THEIR_PYTHON
