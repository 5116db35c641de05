"""The function runs once, in the caller, so all that it does outside tensors is plain's."""

import fcntl
import os
import pickle
import signal
import time

import forcing
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo.parts import batches, classify, descend, fit, mlp, sgd

import nano_accel
from nano_accel import accelerate
from nano_accel.distributed.comm.heap import Heap

SETTINGS = {"slope": 0.0}
shared = accelerate(num_processes=2, disable="tuning")


class Configured(nn.Linear):
    def forward(self, x):
        return F.leaky_relu(super().forward(x), SETTINGS["slope"])


def test_settings_of_other_modules_hold(monkeypatch):
    monkeypatch.setitem(SETTINGS, "slope", 0.4)
    oracle.check(lambda: classify(Configured(6, 3)), 2)


def test_files_locks_iterators_and_clocks_are_plains(tmp_path):
    @shared
    def train(model, optimizer, live, log):
        assert (nano_accel.rank(), nano_accel.world_size(), os.getpid()) == (0, 1, caller)
        fcntl.flock(log, fcntl.LOCK_EX)
        (tmp_path / "run").mkdir()
        for step, (x, y) in enumerate(live):
            if time.perf_counter_ns() % 2:
                model(x)
            print(descend(optimizer, F.cross_entropy(model(x), y)), file=log)
            torch.save(model.state_dict(), tmp_path / "draft")
            (tmp_path / "draft").rename(tmp_path / "run" / f"{step}.pt")
            if step:
                (tmp_path / "run" / f"{step - 1}.pt").unlink()

    model, caller = mlp(), os.getpid()
    with open(tmp_path / "log", "a") as log:
        train(model, sgd(model), iter(batches()), log)
    assert len((tmp_path / "log").read_text().split()) == 4
    assert os.listdir(tmp_path / "run") == ["3.pt"]
    torch.testing.assert_close(torch.load(tmp_path / "run" / "3.pt"), model.state_dict())
    oracle.assert_shared(train.report, 2)


def test_a_signal_handlers_flag_is_seen():
    @shared
    def train(model, optimizer, loader):
        while not flags:
            fit(model, optimizer, loader)
            os.kill(os.getpid(), signal.SIGTERM)
        return "saved"

    flags = []
    before = signal.signal(signal.SIGTERM, lambda *_: flags.append(True))
    try:
        assert train(*classify(mlp())[1:]) == "saved"
    finally:
        signal.signal(signal.SIGTERM, before)


def test_an_optimizer_may_wrap_another():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
            self.zero_grad, self.state_dict = inner.zero_grad, inner.state_dict

        def step(self):
            self.inner.step()

    def make():
        model = mlp()
        return fit, model, Wrapper(sgd(model)), batches()

    oracle.check(make, 2)


def test_workers_import_no_user_code(start_script, tmp_path):
    (tmp_path / "project.py").write_text(
        "import torch\nlog = open('log', 'w')\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x).tanh()"
    )
    process = start_script("""
        import project, torch, nano_accel
        print("first", file=project.log, flush=True)
        with nano_accel.accelerate(num_processes=2, disable="tuning") as report:
            project.Net(3, 2)(torch.ones(4, 3)).sum().backward()
        print(report.models["Net"].shared)
    """)
    assert process.communicate() == ("1\n", "")
    assert (tmp_path / "log").read_text() == "first\n"


def test_weights_and_results_are_ordinary_tensors_afterwards():
    @shared
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        return model(torch.ones(4, 6)).detach(), model[0].weight.detach().numpy()

    _, model, *rest = classify(mlp())
    earlier = model[3].bias.detach()
    output, alias = train(model, *rest)
    ordinary = output, model[3].weight, model[3].weight.grad, model[3].bias
    assert all(each.untyped_storage().resizable() for each in ordinary)
    with torch.no_grad():
        model[0].weight.fill_(7), model[3].bias.fill_(7)
    assert (alias == 7).all() and (earlier == 7).all()


def test_a_forked_child_has_the_weights_as_they_were_and_its_own():
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        x, y = next(iter(loader))
        loss, (hear, tell), (read, write) = F.cross_entropy(model(x), y), os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            os.read(hear, 1)
            os.write(write, pickle.dumps(model[0].weight.tolist()))
            model[0].weight.detach().numpy()[:] = 0
            os._exit(0)
        descend(optimizer, loss)
        fit(model, optimizer, loader)
        os.write(tell, b".")
        seen = pickle.loads(os.read(read, 1 << 16))
        os.waitpid(child, 0)
        for end in hear, tell, read, write:
            os.close(end)
        return seen, fit(model, optimizer, loader)

    oracle.check(lambda: (train, *classify(mlp())[1:]), 2)


def _pinning():
    return sorted(os.sched_getaffinity(0)), torch.get_num_threads()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_workers_are_pinned_and_the_caller_has_every_core_between_calls():
    @shared
    def train(model):
        model(torch.ones(4, 6))
        return _pinning()

    assert train(mlp()) == _pinning()
    cores = train.report.cores[1]
    assert forcing.in_workers(2, _pinning) == [(cores, len(cores))]
    assert {*cores}.isdisjoint(train.report.cores[0])


def test_workers_get_only_the_rows_of_a_table_that_a_batch_looks_up(workers, monkeypatch):
    def make():
        tables = nn.Embedding(900, 3, padding_idx=1), nn.Flatten()
        loader = [(torch.randint(5, (7, 2)), torch.randint(3, (7,))) for _ in range(3)]
        return classify(nn.Sequential(*tables, nn.Linear(6, 3)), loader)

    sizes, take_in = [], Heap.take_in
    monkeypatch.setattr(Heap, "take_in", lambda heap, x: sizes.append(len(x)) or take_in(heap, x))
    report = oracle.check(make, workers, shard_embeddings=True)
    assert report.applied["shard_embeddings"].startswith("0 is split, at most")
    assert max(sizes) == 7
