"""What every rank runs under a launcher. It names each check that holds, for the test to count."""

import builtins
import contextlib
import io
import logging
import os
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
import zoo
from distributed.launch.cluster import jobs
from torch import nn

import nano_accel
from nano_accel import DivergenceError, NanoAccelWarning, WorkerError, accelerate
from nano_accel.engine import execute
from nano_accel.system import cpus

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[1])


def same_as_plain(make, is_compared=True, **flags):
    expected, _ = oracle.outcome(make, lambda function: function, torch.float64)
    actual, wrapped = oracle.outcome(make, accelerate(**oracle.sharing(**flags)), torch.float64)
    if is_compared:
        oracle.assert_same(actual, expected)
    oracle.assert_shared(wrapped.report, SIZE)
    return wrapped.report


def loops_give_the_plain_result():
    for name in (
        "classifier_with_phases_and_a_best_copy",
        "clipping_after_halves_that_cancel",
        "made_inside_and_given_to_setup",
        "sparse_adam",
        "gradient_penalty_through_batchnorm",
        "sequence_first_lstm_that_carries_its_state",
    ):
        same_as_plain(zoo.LOOPS[name])
    same_as_plain(zoo.LOOPS["validation_on_the_main_worker_alone"], is_compared=RANK == 0)
    report = same_as_plain(jobs.wide, num_processes="auto")
    assert (report.num_processes, report.exchange) == (SIZE, os.environ["EXPECTED_EXCHANGE"])
    assert same_as_plain(jobs.wide, process_group_backend="gloo").exchange == "gloo"


def a_block_shares_the_models_that_it_makes():
    with oracle.seeded():
        expected = jobs.train(*jobs.wide(width=16)[1:])
    with oracle.seeded(), accelerate(disable="tuning") as report:
        found = jobs.train(*jobs.wide(width=16)[1:])
    oracle.assert_same(found, expected)
    oracle.assert_shared(report, SIZE)


def other_data_on_one_rank_is_an_error_with_the_fix():
    @accelerate(disable="tuning")
    def train(model, part):
        x = torch.ones(8, 6)
        (model(x * RANK) if part == "inputs" else model(x) * RANK).sum().backward()

    for part in ("inputs", "losses"):
        with pytest.raises(DivergenceError, match=f"different {part}.*\n.*Seed the generator"):
            train(nn.Linear(6, 2), part)
    with pytest.raises(DivergenceError, match=r"(?s)worker 0: calling Linear.*local\(\)"):
        accelerate(lambda model: RANK or model(torch.ones(8, 6)))(nn.Linear(6, 2))


def an_unseeded_loader_gives_every_rank_the_same_batch():
    def noisy(_):
        return torch.tensor(np.random.default_rng().random((8, 8))).float(), torch.arange(8) % 3

    _, model, optimizer, _ = jobs.wide(width=16)
    loader = torch.utils.data.DataLoader(range(3), collate_fn=noisy)
    train = accelerate(lambda *objects: nano_accel.all_gather(jobs.train(*objects)))
    losses = train(model, optimizer, loader)
    assert losses == [losses[0]] * SIZE


def sparsity_and_split_tables_give_the_result_of_one_process():
    jobs.check_sparsity_and_tables()


def collectives_of_every_size_are_exact():
    @accelerate
    def run_collectives():
        group = execute.current().job.group
        for length in (0, 5, 40_000, 700_001):
            for dtype in (torch.float64, torch.int64, torch.bfloat16, torch.complex64):
                values = (torch.arange(length) % 7).to(dtype)
                tensors = [values * (RANK + 1), torch.full((3, 2), RANK).to(dtype).T]
                group.all_reduce(tensors, "sum", 2)
                assert torch.equal(tensors[0], values * SIZE * (SIZE + 1))
                assert (tensors[1] == SIZE * (SIZE - 1)).all()
            wanted = [torch.arange(length * (rank % 3)) + rank for rank in range(SIZE)]
            parts = [part * (rank == RANK) for rank, part in enumerate(wanted)]
            group.all_gather(parts, "fill")
            assert all(map(torch.equal, parts, wanted))
        if getattr(group, "overlaps", False):
            buckets = [torch.full((100_000,), float(RANK + n)) for n in range(3)]
            finishes = [group.start_all_reduce([bucket], "bucket", 1 / SIZE) for bucket in buckets]
            assert nano_accel.all_gather(RANK) == list(range(SIZE))
            for n, finish in enumerate(finishes):
                finish()
                assert (buckets[n] == n + (SIZE - 1) / 2).all()

    run_collectives()


def every_rank_starts_from_rank_0():
    def unseeded(rank):
        def make():
            torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
            train, model, optimizer, loader = jobs.wide(width=16)
            train(model, optimizer, loader)  # so the optimizer's state differs too
            return train, model, optimizer, loader

        return make

    expected, _ = oracle.outcome(unseeded(0), lambda function: function, torch.float64)
    oracle.assert_same(oracle.outcome(unseeded(RANK), accelerate, torch.float64)[0], expected)
    with pytest.raises(DivergenceError, match="Rank 1 was given other models"):
        accelerate(lambda model: None)(nn.Linear(2, 2 + RANK))


def only_rank_0_prints_and_nothing_is_left():
    def state():
        patched = torch.save, builtins.open, io.open, logging.Logger.callHandlers, sys.stdout
        return patched, dict(os.environ), os.sched_getaffinity(0), torch.get_num_threads()

    @accelerate
    def chatter():
        print("once")
        torch.save(torch.ones(2), FOLDER / "saved.pt")
        return torch.load(FOLDER / "saved.pt").sum().item(), torch.get_num_threads()

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        before, descriptors = state(), len(os.listdir("/proc/self/fd"))
        answers = [chatter() for _ in range(3)]
        assert (state(), len(os.listdir("/proc/self/fd"))) == (before, descriptors)
    assert printed.getvalue() == "once\n" * 3 * (RANK == 0)
    assert answers == [(2, len(chatter.report.cores[RANK]))] * 3
    assert not dist.is_initialized()
    with (
        pytest.warns(NanoAccelWarning, match="launcher") if RANK == 0 else contextlib.nullcontext()
    ):
        assert accelerate(num_processes=SIZE + 1)(nano_accel.world_size)() == SIZE
    assert accelerate(num_processes=1)(nano_accel.world_size)() == 1


def a_failure_reaches_everyone_and_the_next_call_works():
    @accelerate
    def fail(culprits):
        if RANK in culprits:
            raise ValueError("bad batch")
        nano_accel.barrier()

    with pytest.raises(ValueError, match="bad batch"):
        fail(range(SIZE))
    expected = (ValueError, "bad batch") if RANK == 1 else (WorkerError, "Rank 1 raised ValueError")
    with pytest.raises(expected[0], match=expected[1]):
        fail([1])
    with pytest.raises(DivergenceError, match="different paths"):
        accelerate(lambda: RANK or nano_accel.barrier())()

    @accelerate(timeout=3)
    def dawdle():
        while RANK == 1 and not (FOLDER / "timed out").exists():
            time.sleep(0.05)
        nano_accel.barrier()

    accelerate(nano_accel.barrier)()
    with pytest.raises(WorkerError, match="Worker 1 has kept the others waiting"):
        dawdle()
    (FOLDER / "timed out").touch()
    same_as_plain(jobs.wide)


def the_cores_are_shared_out():
    """torchrun has set OMP_NUM_THREADS=1, which would leave most of a large host idle."""
    assert os.environ["OMP_NUM_THREADS"] == "1"
    seen = accelerate(lambda: (sorted(os.sched_getaffinity(0)), torch.get_num_threads()))
    own = cpus.assign(SIZE, None)[RANK]
    assert seen() == (sorted(own), len(own))
    every = cpus.allowed()
    chosen = accelerate(seen.__wrapped__, cpu_for_each_process=[every] * SIZE)
    assert chosen() == (every, len(every))


def whole_batches_are_sharded_round_robin():
    """One weight of 1, two epochs of x = 0, 0, 1, 1 and y = 0, in batches of two."""

    @accelerate(split_batches=False, auto_lr=False)
    def train(model, optimizer, loader):
        for _ in range(2):
            for x in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1 + RANK)
    loader = torch.utils.data.DataLoader(torch.tensor([[0.0], [0.0], [1.0], [1.0]]), 2)
    train(model, torch.optim.SGD(model.parameters(), 0.5), loader)
    assert model.weight.item() == 0.25


def ccl_is_used_where_its_bindings_import():
    """Intel's bindings fit only old versions of torch, so these register gloo under its name."""
    with pytest.raises(nano_accel.ConfigError, match="needs oneccl_bindings_for_pytorch"):
        accelerate(process_group_backend="ccl")(print)()
    made = []

    def create(*arguments):
        made.append(dist.ProcessGroupGloo(*arguments))
        return made[-1]

    sys.modules["oneccl_bindings_for_pytorch"] = types.ModuleType("oneccl_bindings_for_pytorch")
    dist.Backend.register_backend("ccl", create, devices=["cpu"])
    assert same_as_plain(jobs.wide, process_group_backend="ccl").exchange == "ccl"
    assert len(made) == 1


def the_users_own_process_group_works_beside_ours():
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["EXPECTED_INTERFACE"]
    dist.init_process_group("gloo")
    total = torch.ones(1)
    accelerate(dist.all_reduce)(total)
    assert total == SIZE
    dist.destroy_process_group()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name]()
        with open(FOLDER / f"rank{RANK}", "a") as done:
            print(name, file=done)
