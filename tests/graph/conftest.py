import copy

import forcing
import pytest
import torch
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.graph import engine


@pytest.fixture(autouse=True)
def every_size_counts(kernels, monkeypatch):
    monkeypatch.setattr(engine, "_MACS_FOR_A_BYTE", 0)
    monkeypatch.setattr("nano_accel.system.copy_on_write._SMALLEST_BYTES", 64)
    with forcing.forced("first"):
        yield


@pytest.fixture
def as_plain():
    """Runs `function` on copies of `objects`, plain and accelerated, and gives the report."""

    def run(function, *objects, **flags):
        results, fast = [], accelerate(function, **flags)
        for each in (function, fast):
            arguments = copy.deepcopy(objects)
            torch.manual_seed(1)
            results.append((each(*arguments), torch.rand(1)))
        assert_close(*results[::-1], atol=2e-5, rtol=2e-4, equal_nan=True)
        return fast.report

    return run
