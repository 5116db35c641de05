"""Calls in several threads, and threads inside one call."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import forcing
import optuna
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:This CPU has no native")
FLAGS = [{"precision": 64}, {"precision": "bf16"}, {"sparsity": 0.5}, {}]


def observed(each_step=lambda: None):
    """The dtype inside the model, and the share of zeros in its weight."""
    model, dtypes = nn.Linear(8, 8), set()
    model.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        each_step()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    return dtypes.pop(), model.weight.eq(0).float().mean().item()


EXPECTED = [(torch.float64, 0), (torch.bfloat16, 0), (torch.float32, 0.5), (torch.float32, 0)]


@pytest.mark.parametrize("around", [contextlib.nullcontext, lambda: accelerate(precision=16)])
def test_calls_at_the_same_time_each_keep_their_own_flags(around):
    calls, together = (
        [accelerate(observed, **each) for each in FLAGS],
        threading.Barrier(4, timeout=60),
    )
    before = nn.Module.__call__
    with around(), ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda call: call(together.wait), calls)] == EXPECTED
    assert [call.report.steps for call in calls] == [3] * 4
    assert nn.Module.__call__ is before


def test_optunas_threads_keep_their_flags():
    def objective(trial):
        found[trial.number] = accelerate(observed, **FLAGS[trial.number % 4])()
        return 0

    found = {}
    optuna.create_study().optimize(objective, n_trials=8, n_jobs=2)
    assert [found[number] for number in range(8)] == EXPECTED * 2


@pytest.mark.parametrize(("flags", "expected"), [*zip(FLAGS, EXPECTED, strict=True)], ids=str)
def test_threads_that_a_call_starts_have_its_flags_and_are_in_its_report(flags, expected):
    def in_a_thread(function):
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(function).result()

    with accelerate(**flags) as report:
        found = [in_a_thread(observed), in_a_thread(lambda: in_a_thread(observed))]
    assert found == [expected] * 2
    assert (report.steps, "fused" in report.applied) == (6, True)


def test_a_thread_ends_with_no_mode_for_pytorch_to_free():
    class Last:
        def __del__(self):
            left.append(torch._C._len_torch_function_stack())

    def work():
        observed()
        local.last = Last()

    left, local = [], threading.local()
    with accelerate(precision=64):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert left == [0]


@pytest.mark.usefixtures("kernels")
def test_an_older_thread_follows_only_for_the_calls_model_and_only_during_it():
    model, x = nn.Linear(8, 8), torch.randn(8, 8)
    expected = copy.deepcopy(model)(x)
    with ThreadPoolExecutor(1) as old, ThreadPoolExecutor(1) as other, forcing.forced("first"):
        for threads in (old, other):
            threads.submit(int).result()

        @accelerate(precision=64)
        def function(model):
            return old.submit(model, x).result(), other.submit(observed).result()

        output, unrelated = function(model)
        assert output.dtype is torch.float64 and unrelated == (torch.float32, 0)
        assert_close(output.float(), expected)
        assert old.submit(observed).result() == (torch.float32, 0)
        fast = accelerate(lambda model: old.submit(model, x).result())
        assert_close(fast(model), expected)
    assert "matmul" in fast.report.operators
