"""A worker's death loses nothing, and no worker outlives the caller."""

import os
import signal

import forcing
import oracle
import psutil
import pytest
import torch
import torch.nn.functional as F
from zoo.parts import ConvNet, batches, classify, fit, mlp

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch.split import workers as line
from nano_accel.distributed.split.share import Share
from nano_accel.engine import execute


def signal_a_worker(number=signal.SIGKILL):
    if running := execute.here():
        os.kill(running.job.team._workers.pool.pids[-1], number)


def check_with_one_warning(make, workers, match, **flags):
    with pytest.warns(NanoAccelWarning, match=match) as caught:
        report = oracle.check(make, workers, shared=False, **flags)
    assert len(caught) == 1 and "Nothing is lost" in str(caught[0].message)
    return report.models["ConvNet"]


def conv_net(train):
    return lambda: (train, *classify(ConvNet(), batches(shape=(2, 6, 6)))[1:])


def test_a_death_at_any_point_of_a_step_ends_with_plains_result():
    def train(model, optimizer, loader):
        stepping = optimizer.register_step_pre_hook(
            lambda *_: step == 3 and signal_a_worker() or None
        )
        for step, (x, y) in enumerate([*loader, *loader]):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            if step == 1:
                signal_a_worker()
            loss.backward()
            optimizer.step()
        stepping.remove()

    calls = check_with_one_warning(conv_net(train), 3, "Worker 2 was killed by SIGKILL")
    assert (calls.shared, calls.whole) == (7, 1)


def _die_at_the_second_norm():
    def gather(worker, value, purpose, plain=line.Worker.all_gather_object, seen=[]):  # noqa: B006
        seen.append(purpose)
        if len(seen) == 3:
            os.abort()
        return plain(worker, value, purpose)

    line.Worker.all_gather_object = gather


def test_a_crash_inside_batch_norm_updates_its_statistics_once():
    forcing.in_workers(2, _die_at_the_second_norm)
    calls = check_with_one_warning(conv_net(fit), 2, "(?s)SIGABRT.*in gather")
    assert (calls.shared, calls.whole) == (7, 1)


def test_a_worker_that_outlasts_the_timeout_is_replaced():
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        signal_a_worker(signal.SIGSTOP)
        model(next(iter(loader))[0])

    check_with_one_warning(conv_net(train), 2, "did not answer within", timeout=3)


def test_workers_that_cannot_start_leave_the_work_to_the_caller(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    calls = check_with_one_warning(conv_net(fit), 2, "exited with status")
    assert (calls.shared, calls.reason) == (0, "its workers kept dying")


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_handlers_exception_in_a_round_is_raised_and_leaves_no_worker(
    error, monkeypatch, survivors
):
    def interrupted(*_):
        pids.extend(running.job.team._workers.pool.pids[1:])
        raise error

    model, pids = mlp(), []
    before = os.sched_getaffinity(0), torch.get_num_threads()
    monkeypatch.setattr(Share, "forward", interrupted)
    with pytest.raises(error), accelerate(num_processes=2, disable="tuning"):
        running = execute.here()
        model(torch.ones(4, 6))
    assert pids and not survivors(pids)
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before


def test_workers_die_with_a_killed_caller(start_script, survivors):
    process = start_script("""
        import torch, nano_accel
        with nano_accel.accelerate(num_processes=3, disable="tuning"):
            model = torch.nn.Linear(3, 2)
            while True:
                model(torch.ones(4, 3)).sum().backward()
                print(flush=True)
    """)
    process.stdout.readline()
    pids = [child.pid for child in psutil.Process(process.pid).children()]
    process.kill()
    assert len(pids) == 2 and not survivors(pids)


def test_a_round_costs_two_messages_for_each_worker(workers, monkeypatch):
    def step(model, x):
        model(x).sum().backward()
        messages.clear()
        model(x)
        return len(messages)

    messages = []
    for name in ("send_pickled", "receive"):
        plain = getattr(Channel, name)
        monkeypatch.setattr(Channel, name, lambda *a, plain=plain: messages.append(1) or plain(*a))
    fast = accelerate(step, num_processes=workers, disable="tuning")
    assert fast(mlp(), torch.ones(6, 6)) == 2 * (workers - 1)
