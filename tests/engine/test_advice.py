import warnings

import pytest
import torch
from torch import nn

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.config.flags import Config
from nano_accel.engine import advice
from nano_accel.engine.job import Job, record_failure
from nano_accel.ops import arithmetic


@pytest.mark.parametrize(
    ("spent", "processes", "fast", "expected"),
    [
        ({"data": 6, "forward": 4}, 1, (), ["more num_workers"]),
        ({"data": 1, "forward": 9}, 1, (), []),
        ({"data": 0.006, "forward": 0.004}, 1, (), []),
        ({"optimizer": 4, "forward": 6}, 1, ("bf16",), []),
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
    job.report.in_kernels = 0.7 * spent["forward"]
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
        (lambda: None, "no call of a torch.nn.Module"),
        (lambda: nn.Linear(2, 2)(torch.ones(2)), "too small"),
        (lambda: nn.Linear(2, 2).double()(torch.ones(2).double()), "the model is float64"),
        (
            lambda: [nn.Linear(2, 2, device=d)(torch.ones(2, device=d)) for d in ("meta", "cpu")],
            "too small",
        ),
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


@pytest.mark.usefixtures("kernels")
@pytest.mark.filterwarnings("ignore:Nothing in this call")
def test_a_pass_that_did_nothing_gives_the_true_reason():
    model, x = nn.Linear(512, 512), torch.ones(512, 512)
    for function, reason in (
        (lambda: model.forward(x), "no call of a torch.nn.Module"),
        (lambda: model.double()(x.double()), "the model is float64"),
    ):
        (fast := accelerate(function))()
        assert all(reason in fast.report.skipped[name] for name in ("graph", "matmul", "plans"))


def test_a_lack_of_memory_is_not_called_a_bug():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.warns(NanoAccelWarning, match="(?s)Memory ran out.*smaller batch"):
        record_failure(Job(Config()), "linear", str(caught.value))
