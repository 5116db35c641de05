import warnings

import pytest
import torch
from torch import nn

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.config.flags import Config
from nano_accel.engine import advice
from nano_accel.engine.job import Job
from nano_accel.ops import arithmetic


@pytest.mark.parametrize(
    ("spent", "processes", "fast", "expected"),
    [
        ({"data": 6, "forward": 4}, 1, (), ["more num_workers"]),
        ({"data": 1, "forward": 9}, 1, (), []),
        ({"data": 1, "forward": 9}, 1, ("bf16",), ['precision="auto"']),
        ({"data": 1, "forward": 9}, 1, ("int16",), ['precision="auto"']),
        ({"exchange": 4, "data": 3, "forward": 3}, 2, (), ["fewer processes", "more num_"]),
        ({"other": 8, "forward": 2, "tuning": 90}, 1, ("bf16",), ["a profiler"]),
    ],
)
def test_the_advice_follows_the_time(monkeypatch, spent, processes, fast, expected):
    monkeypatch.setattr(arithmetic, "fast_here", lambda: fast)
    job = Job(Config())
    job.report.spent |= spent
    job.report.num_processes, job.report.steps, job.report.operators = processes, 5, {"matmul": 1}
    found = advice.for_job(job)
    assert len(found) == len(expected) and all(map(str.startswith, found, expected))


def warnings_of(function, calls=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(calls):
            function()
    return [each for each in caught if each.category is NanoAccelWarning]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda: None, "called no torch.nn.Module"),
        (lambda: nn.Linear(2, 2)(torch.ones(2)), "too small"),
        (lambda: nn.Linear(2, 2).double()(torch.ones(2).double()), "the model is float64"),
        (lambda: torch.compile(nn.Linear(2, 2), backend="eager")(torch.ones(2)), "compiled"),
    ],
)
def test_a_call_that_gains_nothing_warns_once_with_the_reason(function, reason):
    (warning,) = warnings_of(accelerate(function))
    assert reason in str(warning.message) and warning.filename == __file__


def test_a_call_that_gains_anything_does_not_warn():
    def function():
        layer = nn.Linear(2, 2).double()
        optimizer = torch.optim.Adam(layer.parameters())
        for _ in range(2):
            layer(torch.ones(2).double()).sum().backward()
            optimizer.step()

    assert warnings_of(accelerate(function)) == []
