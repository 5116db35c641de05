"""Runs a function plain and accelerated from the same seed, and compares all that it leaves."""

import collections
import contextlib
import math
import random
import types
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from nano_accel import NanoAccelWarning, accelerate


@contextlib.contextmanager
def seeded(dtype=torch.float64):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def flatten(value, path="", seen=None):
    """Every leaf under `value`, by path. A second way to an object gives the first one's path."""
    seen = {} if seen is None else seen
    if value is None or isinstance(value, (int, float, str, bytes, np.generic)):
        return {path: value}
    if not isinstance(value, tuple):
        if id(value) in seen:
            return {path: f"the same object as {seen[id(value)][0]}"}
        seen[id(value)] = path, value
    if nn.parameter.is_lazy(value):
        return {path: "uninitialized"}
    if isinstance(value, torch.Tensor):
        grad = value.grad if value.is_leaf else None
        dense = [t if t is None else t.detach().to_dense() for t in (value, grad)]
        found = {path: dense[0], f"{path}.grad": dense[1], f"{path}.learns": value.requires_grad}
        return found | {f"{path}.is_contiguous": dense[0].is_contiguous()}
    if isinstance(value, np.ndarray):
        return {path: torch.tensor(value)}
    leaves = {f"{path}.type": type(value).__name__}
    for name, part in _parts(value).items():
        leaves |= flatten(part, f"{path}.{name}", seen)
    return leaves


def _parts(value):
    if isinstance(value, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)):
        return value.state_dict()
    if isinstance(value, (dict, collections.UserDict)):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, types.FunctionType):
        return dict(enumerate(cell.cell_contents for cell in value.__closure__ or ()))
    if isinstance(value, torch.Generator):
        return {"state": value.get_state()}
    if isinstance(value, (type, DataLoader)) or not hasattr(value, "__dict__"):
        return {}
    if isinstance(value, nn.Module):  # hooks are keyed by a process-wide counter
        return {k: len(v) if k.endswith("hooks") else v for k, v in vars(value).items()}
    return vars(value)


def assert_same(actual, expected, tolerance=1e-9):
    actual, expected = flatten(actual), flatten(expected)
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, (torch.Tensor, float)):
            torch.testing.assert_close(
                actual[path],
                value,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, path=path: f"{path}: {text}",
            )
        else:
            assert actual[path] == value, path


def outcome(make, wrap, dtype):
    with seeded(dtype):
        function, *args = make()
        wrapped = wrap(function)
        returned = wrapped(*args)
        draws = torch.rand(1), random.random(), np.random.rand()
        return {"returned": returned, "args": args, "closure": function, "draws": draws}, wrapped


def sharing(disable=(), **flags):
    """Flags under which even a tiny call is shared."""
    return {**flags, "disable": ["tuning", *([disable] if isinstance(disable, str) else disable)]}


def check(make, workers, *, shared=True, dtype=torch.float64, tolerance=1e-9, **flags):
    """`make()` gives `(function, *args)`. Gives the report."""
    flags = sharing(**flags) if workers not in (1, "auto") else flags
    expected, _ = outcome(make, lambda function: function, dtype)
    with warnings.catch_warnings() if shared else contextlib.nullcontext():
        if shared:
            warnings.simplefilter("error", NanoAccelWarning)
            warnings.filterwarnings(
                "ignore", "Nothing in this call could be|This CPU has no native"
            )
        actual, wrapped = outcome(make, accelerate(num_processes=workers, **flags), dtype)
    assert_same(actual, expected, tolerance)
    if shared and workers > 1:
        assert_shared(wrapped.report, workers)
    return wrapped.report


def assert_shared(report, workers):
    assert any(calls.shared for calls in report.models.values()), report
    for calls in report.models.values():
        assert calls.reason is None, report
        assert calls.largest_share == math.ceil(calls.largest_batch / workers), report
