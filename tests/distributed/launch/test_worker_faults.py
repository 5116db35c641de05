"""Exceptions, deaths and interrupts: quick, named, and with the training so far kept."""

import ctypes
import importlib
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from every_worker import in_workers
from torch import nn

from nano_accel import DivergenceError, WorkerError, all_gather, barrier, rank
from nano_accel.distributed.launch import supervise

# The promise is two seconds, which the soak run measures. This leaves room for a busy machine.
SOON = 30
KILL_AFTER = supervise._KILL_AFTER


@pytest.fixture(autouse=True)
def a_starved_worker_is_not_taken_for_a_stuck_one(monkeypatch):
    monkeypatch.setattr(supervise, "_KILL_AFTER", SOON / 2)


def pids(backend=in_workers):
    return backend(lambda: all_gather(os.getpid()))()


def test_an_exception_arrives_as_itself_with_the_workers_traceback_and_the_changes(monkeypatch):
    monkeypatch.setattr(supervise, "_STOP_AFTER", SOON / 4)

    class Diverged(ArithmeticError):
        def __init__(self, step, *, loss):
            super().__init__(f"step {step}")
            self.loss = loss

    @in_workers
    def train(log):
        if rank() == 0:
            time.sleep(0.2)  # worker 1 fails first, and worker 0 must still get this far
        log.append("step")
        raise Diverged(3, loss=torch.tensor(2.0))

    log, before = [], pids()
    with pytest.raises(Diverged, match="step 3") as caught:
        train(log)
    assert caught.value.loss == 2 and log == ["step"]
    assert "raise Diverged(3" in str(caught.value.__cause__)
    assert train.report.exchange == "shared memory" and pids() == before


@pytest.mark.parametrize(
    ("failing", "wait"), [(0, barrier), (1, lambda: time.sleep(60))], ids=["waiting", "busy"]
)
def test_one_workers_exception_stops_the_other(over_each_backend, failing, wait):
    @over_each_backend
    def train(log):
        log.append(rank())
        if rank() == failing:
            raise FileNotFoundError(2, "missing", "data.pt")
        wait()

    log, before, started = [], pids(over_each_backend), time.monotonic()
    with pytest.raises(FileNotFoundError, match="data.pt") as caught:
        train(log)
    assert time.monotonic() - started < SOON
    assert f"in worker {failing}" in str(caught.value.__cause__)
    assert log == [0] and pids(over_each_backend) == before


def test_an_exception_that_holds_something_unsendable_keeps_its_type():
    def fail():
        raise ValueError("bad", threading.Lock())

    with pytest.raises(ValueError, match="bad"):
        in_workers(fail)()


def test_sys_exit_exits_the_caller_with_its_code():
    with pytest.raises(SystemExit) as caught:
        in_workers(lambda: sys.exit(3))()
    assert caught.value.code == 3


def test_a_worker_that_returns_alone_is_an_error_and_not_a_wait(over_each_backend):
    with pytest.raises(
        DivergenceError, match=r"(?s)0: barrier.*faults.py:\d+.*1: the end of the f"
    ):
        over_each_backend(lambda: rank() == 0 and barrier())()


def test_workers_on_different_branches_are_each_given_their_line():
    def branch(model):
        if rank() == 0:
            model(torch.ones(4, 1)).sum().backward()
        else:
            barrier()

    line = branch.__code__.co_firstlineno
    places = rf"worker 0: .*faults.py:{line + 2}\n  worker 1: barrier.*faults.py:{line + 4}\n"
    with pytest.raises(DivergenceError, match=places):
        in_workers(branch)(nn.Linear(1, 1))


def test_replicas_that_differ_are_an_error_and_not_a_result():
    with pytest.raises(DivergenceError, match="weights of worker 1"):
        in_workers(lambda model: model.bias.data.add_(rank()))(nn.Linear(1, 1))


def test_a_slow_worker_is_waited_for_asleep(over_each_backend):
    @over_each_backend
    def wait():
        barrier()
        time.sleep(1.0 * rank())
        before = time.thread_time()
        barrier()
        return time.thread_time() - before

    assert wait() < 0.2


def test_a_signal_handler_that_raises_in_the_caller_keeps_the_training():
    @in_workers
    def train(log, caller):
        log.append("step")
        barrier()
        if rank() == 0:
            os.kill(caller, signal.SIGUSR1)
        time.sleep(60)

    log, before = [], pids()
    previous = signal.signal(signal.SIGUSR1, handler := lambda *_: sys.exit("preempted"))
    try:
        with pytest.raises(SystemExit, match="preempted"):
            train(log, os.getpid())
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is handler
    assert log == ["step"] and pids() == before


def test_a_function_may_catch_a_ctrl_c_that_comes_between_collectives():
    @in_workers
    def train(caller):
        try:
            barrier()
            if rank() == 0:
                os.kill(caller, signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            return "stopped early"

    try:
        result = train(os.getpid())
    except KeyboardInterrupt:
        result = None
    assert result == "stopped early"


def test_ctrl_c_raises_with_whole_steps_in_the_callers_model(over_each_backend):
    class Slow(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 1
                time.sleep(0.2 if parameter.item() == 4 else 0.001)  # longer than we wait

    @over_each_backend
    def train(optimizer, caller):
        for step in range(10**6):
            if step == 3 and rank() == 0:
                threading.Timer(0.05, os.kill, (caller, signal.SIGINT)).start()
            optimizer.step()
            barrier()

    weights = [nn.Parameter(torch.zeros(1)) for _ in range(8)]
    handler, before, started = (
        signal.getsignal(signal.SIGINT),
        pids(over_each_backend),
        time.monotonic(),
    )
    with pytest.raises(KeyboardInterrupt):
        train(Slow(weights, {}), os.getpid())
    assert time.monotonic() - started < SOON
    assert weights[0].item() >= 4 and len({weight.item() for weight in weights}) == 1
    assert signal.getsignal(signal.SIGINT) is handler and pids(over_each_backend) == before


def test_a_function_that_catches_ctrl_c_carries_on_as_the_plain_call_would(over_each_backend):
    @over_each_backend
    def train(model, caller):
        try:
            for step in range(10**6):
                model(torch.ones(4, 1)).sum().backward()
                if step == 3 and rank() == 0:
                    os.kill(caller, signal.SIGINT)
        except KeyboardInterrupt:
            model.zero_grad()
        return model(torch.zeros(4, 1)).tolist()

    model = nn.Linear(1, 1)
    try:
        outputs = train(model, os.getpid())
    except KeyboardInterrupt:
        outputs = None
    assert outputs == [[model.bias.item()]] * 4


def test_ctrl_c_reaches_a_function_that_runs_no_collective():
    @in_workers
    def wait(log, caller):
        try:
            barrier()
            if rank() == 0:
                os.kill(caller, signal.SIGINT)
            time.sleep(60)
        finally:
            log.append("cleaned up")

    pids()
    log, started = [], time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        wait(log, os.getpid())
    assert log == ["cleaned up"] and time.monotonic() - started < SOON


def test_ctrl_c_during_the_write_back_waits_for_all_of_it():
    class Interrupting(list):
        def extend(self, items):
            signal.raise_signal(signal.SIGINT)
            super().extend(items)

    first, second = Interrupting(), []
    with pytest.raises(KeyboardInterrupt):
        in_workers(lambda a, b: (a.append(1), b.append(2)))(first, second)
    assert (first, second) == ([1], [2])


def test_a_worker_that_is_stuck_in_native_code_does_not_hold_up_anothers_exception(
    over_each_backend, survivors, monkeypatch
):
    @over_each_backend
    def train(log):
        log.append("step")
        barrier()
        if rank() == 0:
            raise KeyError("planned")
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(120)

    monkeypatch.setattr(supervise, "_KILL_AFTER", KILL_AFTER)
    log, before, started = [], pids(over_each_backend), time.monotonic()
    with pytest.raises(KeyError, match="planned"):
        train(log)
    assert time.monotonic() - started < SOON
    assert log == ["step"] and survivors(before) == []


def test_a_killed_worker_is_named_and_worker_0s_training_is_kept(over_each_backend, survivors):
    @over_each_backend
    def train(log):
        log.append("step")
        barrier()
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        barrier()

    log, before, started = [], pids(over_each_backend), time.monotonic()
    with pytest.raises(WorkerError, match="Worker 1 was killed by SIGKILL"):
        train(log)
    assert time.monotonic() - started < SOON
    assert log == ["step"] and survivors(before) == []


def test_a_crash_in_worker_0_shows_where_and_leaves_the_objects_untouched():
    @in_workers
    def crash(log):
        log.append("step")
        if rank() == 0:
            ctypes.string_at(0)
        barrier()

    log = []
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 was killed by SIGSEGV.*in crash.*step 0"):
        crash(log)
    assert log == []


def test_a_worker_that_died_between_calls_is_replaced(survivors):
    before = pids()
    os.kill(before[1], signal.SIGKILL)
    assert survivors(before[1:]) == []
    assert set(pids()).isdisjoint(before)


def test_workers_that_were_stopped_inside_an_import_are_replaced(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text(
        "import os, signal, time, nano_accel\n"
        "nano_accel.barrier()\n"
        f"nano_accel.rank() or os.kill({os.getpid()}, signal.SIGINT)\n"
        "time.sleep(60)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    pids = []

    @in_workers
    def train():
        pids.extend(all_gather(os.getpid()))
        importlib.import_module("slow_module")

    with pytest.raises(KeyboardInterrupt):
        train()
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
