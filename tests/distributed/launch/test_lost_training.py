"""What the caller's objects hold after a fault: periodic write-back, shards, and `timeout`."""

import contextlib
import os
import signal
import time

import psutil
import pytest
import torch
from every_worker import in_workers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import DivergenceError, WorkerError, barrier, rank
from nano_accel.distributed.ddp.transfer import periodic_writeback
from nano_accel.errors import NanoAccelWarning
from nano_accel.passes import Pass


@pytest.fixture
def saves_after_every_step(monkeypatch):
    monkeypatch.setattr(periodic_writeback, "SECONDS", 0.0)


def task():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
    model = nn.Sequential(*layers).double()
    data = TensorDataset(torch.randn(96, 4).double(), torch.randn(96, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return model, optimizer, DataLoader(data, 8, shuffle=True), []


def train(model, optimizer, loader, losses, stop=None, fault=None):
    for inputs, targets in loader:
        if len(losses) == stop:
            return fault and fault()
        optimizer.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        losses.append(loss.item())
        optimizer.step()


def state(model, optimizer, loader, losses):
    return model.state_dict(), optimizer.state_dict()["state"], losses, torch.get_rng_state()


def state_after(steps, backend=in_workers):
    """What a call leaves that returns after so many steps."""
    objects = task()
    backend(train)(*objects, stop=steps)
    return state(*objects)


def killing(victim):
    def fault():
        barrier()
        if rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        barrier()

    return fault


class Halves(Pass):
    """Each worker keeps every other weight, and between steps has NaN for the rest."""

    name = "halves"

    @contextlib.contextmanager
    def apply(self, job):
        group, weight = job.group, job.modules[0].weight.data.view(2, -1)
        job.scattered.add(self.name)
        weight[1 - group.rank] = torch.nan
        try:
            yield
        finally:
            group.all_gather(list(weight), "making it whole")
            job.scattered.discard(self.name)


class HalvesInParts(Pass):
    name = "halves"

    @contextlib.contextmanager
    def apply(self, job):
        weight = job.modules[0].weight.data.view(2, -1)
        job.scattered.add(self.name)
        weight[1 - job.rank] = torch.nan
        try:
            yield
        finally:
            job.parts[0] = list(weight)
            job.scattered.discard(self.name)


def count_up(model, optimizer, steps, fault):
    for _ in range(steps):
        model.weight.grad = -torch.ones_like(model.weight)
        optimizer.step()
    fault()


def counter():
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), 1.0)


@pytest.mark.parametrize("flags", [{}, {"precision": 64}], ids=["default", "cast"])
def test_periodic_write_back_changes_no_bit_and_leaves_nothing_open(monkeypatch, flags):
    def run():
        model, optimizer, loader, losses = objects = task()
        if flags:
            model.float()
            loader.dataset.tensors = tuple(t.float() for t in loader.dataset.tensors)
        in_workers(**flags)(train)(*objects)
        return state(*objects), psutil.Process().num_fds()

    without = run()
    monkeypatch.setattr(periodic_writeback, "SECONDS", 0.0)
    torch.testing.assert_close(run(), without, rtol=0, atol=0)


@pytest.mark.parametrize(("halves", "failing"), [(Halves, 0), (HalvesInParts, 1)])
def test_shards_are_gathered_after_an_exception(over_each_backend, halves, failing):
    def fault():
        if rank() == failing:
            raise KeyError("planned")
        barrier()

    model, optimizer = counter()
    with pytest.raises(KeyError, match="planned"):
        over_each_backend(passes=[halves])(count_up)(model, optimizer, 3, fault)
    assert model.weight.tolist() == [[3, 3], [3, 3]]


def test_shards_are_gathered_after_a_ctrl_c_between_collectives(over_each_backend):
    def fault(caller=os.getpid()):  # noqa: B008
        barrier()
        if rank() == 0:
            os.kill(caller, signal.SIGINT)
            barrier()
        time.sleep(60)

    model, optimizer = counter()
    with pytest.raises(KeyboardInterrupt):
        over_each_backend(passes=[Halves])(count_up)(model, optimizer, 3, fault)
    assert model.weight.tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("halves", [Halves, HalvesInParts])
def test_a_step_that_only_one_shard_made_is_not_written_back(
    over_each_backend, saves_after_every_step, halves
):
    def uneven(model, optimizer):
        count_up(model, optimizer, 2, barrier)
        count_up(model, optimizer, 1 - rank(), lambda: 1 / 0)

    model, optimizer = counter()
    with pytest.raises(ZeroDivisionError, match="objects hold step 2 "):
        over_each_backend(passes=[halves])(uneven)(model, optimizer)
    assert model.weight.tolist() == [[2, 2], [2, 2]]


def test_a_write_back_that_fails_warns_and_the_training_goes_on(saves_after_every_step):
    class Homebound(Pass):
        name = "homebound"

        @contextlib.contextmanager
        def apply(self, job):
            home = os.getpid()
            yield
            if os.getpid() != home:
                os._exit(1)

    model, optimizer = counter()
    with pytest.warns(NanoAccelWarning, match="could not be copied"):
        in_workers(passes=[Homebound])(count_up)(model, optimizer, 2, barrier)
    assert model.weight.tolist() == [[2, 2], [2, 2]]


def test_short_waits_and_slow_write_backs_do_not_add_up_to_a_timeout(saves_after_every_step):
    class Slow(Pass):
        name = "slow"

        @contextlib.contextmanager
        def apply(self, job):
            home = os.getpid()
            yield
            time.sleep(2.5 * (os.getpid() != home))

    model, optimizer = counter()
    in_workers(count_up)(model, optimizer, 1, barrier)
    in_workers(passes=[Slow], timeout=2)(count_up)(model, optimizer, 1, barrier)
    assert model.weight.tolist() == [[2, 2], [2, 2]]


def test_timeout_shows_every_workers_stack_and_keeps_the_last_step(over_each_backend):
    def dawdle():
        if rank() == 1:
            time.sleep(60)
        barrier()

    expected = state_after(2, over_each_backend)  # first, since a first call's imports may be slow
    objects = task()
    stacks = r"(?s)timeout=2 .*Worker 0, .* in dawdle.*Worker 1, .* in dawdle.*in train.*step 2 "
    with pytest.raises(WorkerError, match=stacks):
        over_each_backend(timeout=2)(train)(*objects, stop=2, fault=dawdle)
    torch.testing.assert_close(state(*objects), expected)


def test_after_worker_0s_death_the_objects_are_at_the_step_that_is_named(saves_after_every_step):
    expected, objects = state_after(3), task()
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 was killed by SIGKILL.*hold step 3 "):
        in_workers(train)(*objects, stop=3, fault=killing(0))
    torch.testing.assert_close(state(*objects), expected)
    assert all(
        vars(ours).keys() == vars(new).keys()
        for ours, new in zip(objects[0], task()[0], strict=True)
    )


def test_a_dead_workers_shard_comes_from_the_last_write_back(saves_after_every_step):
    model, optimizer = counter()
    with pytest.raises(WorkerError, match="step 3 of this call, the last that was written back"):
        in_workers(passes=[HalvesInParts])(count_up)(model, optimizer, 3, killing(1))
    assert model.weight.tolist() == [[3, 3], [3, 3]]


def test_a_frozen_worker_0_times_out_and_a_loop_without_an_optimizer_is_kept(
    saves_after_every_step, tmp_path
):
    class Freezing:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGSTOP)

    def by_hand(model, steps):
        for _ in range(steps):
            model(torch.ones(2, 2)).sum().backward()
            model.weight.data += 1
        if rank() == 0 and steps > 1:
            torch.save(Freezing(), tmp_path / "model.pt")

    in_workers(by_hand)(counter()[0], 1)
    model = counter()[0]
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 does not answer.*hold step 2 "):
        in_workers(timeout=2)(by_hand)(model, 3)
    assert model.weight.tolist() == [[2, 2], [2, 2]] and list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:.*was made whole")
def test_a_step_that_worker_0_does_not_make_on_a_sharded_table_loses_no_earlier_one():
    def train(model, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            model(torch.arange(4)).sum().backward()
            if step == 3 and rank() == 0:
                barrier()
            optimizer.step()

    model = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False)
    with pytest.raises(DivergenceError):
        in_workers(train, shard_embeddings=True)(model, torch.optim.SGD(model.parameters(), 1.0))
    assert model.weight.eq(-3).all()
