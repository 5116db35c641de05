"""A driver on a Ray cluster of two nodes, with two CPUs on the first and one on the second."""

import contextlib
import functools
import io
import logging
import os
import signal
import socket
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import oracle
import psutil
import pytest
import ray
import torch
import zoo
from distributed.launch.cluster import jobs
from ray.util.placement_group import placement_group_table

import nano_accel
from nano_accel import ConfigError, WorkerError, accelerate
from nano_accel.distributed.ddp.transfer import periodic_writeback
from nano_accel.distributed.launch.cluster import ray_actor, ray_member, ray_placement, ray_pool
from nano_accel.engine import execute

FOLDER = Path(sys.argv[1])
ON_RAY = {"distributed_backend": "ray"}
WHOLE = {"split_batches": False, "auto_lr": False, **ON_RAY}


def on_ray(function):
    """In every actor. Whole-batch mode needs a loader, though the function may not read it."""
    fast = accelerate(lambda loader, *args: function(*args), num_processes=3, **WHOLE)
    return functools.partial(fast, torch.utils.data.DataLoader([0]))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_nothing_is_left(pids=()):
    eventually(lambda: {g["state"] for g in placement_group_table().values()} == {"REMOVED"})
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


@on_ray
def where():
    context = ray.get_runtime_context()
    own = os.getpid(), context.get_node_id(), context.get_actor_id()
    assert context.get_placement_group_id()
    return list(zip(*nano_accel.all_gather(own), strict=True))


def a_cluster_that_is_too_small_is_an_error():
    with pytest.raises(ConfigError, match=r"too small: 4 workers need 4 CPUs.*\[\d, \d\]"):
        accelerate(num_processes=5, **ON_RAY)(print)()
    taken = ray.util.placement_group([{"CPU": 1}])
    assert taken.wait(30)
    with pytest.raises(ConfigError, match="too small.*after 1 s"):
        oracle.check(jobs.wide, 4, timeout=1, **ON_RAY)
    ray.util.remove_placement_group(taken)
    assert_nothing_is_left()


def loops_give_the_plain_result():
    assert oracle.check(jobs.wide, 4, **ON_RAY).exchange == "sockets"
    for name in (
        "classifier_with_phases_and_a_best_copy",
        "gan",
        "sequence_first_lstm_that_carries_its_state",
        "sparse_adam",
    ):
        oracle.check(zoo.LOOPS[name], 4, **ON_RAY)


def a_lost_actor_of_split_mode_loses_nothing():
    def make():
        def train(model, optimizer, loader):
            first = jobs.train(model, optimizer, loader)
            if running := execute.here():
                ray.kill(running.job.team._workers.pool.members[-1]._placed.actor)
            return first, jobs.train(model, optimizer, loader)

        return train, *jobs.wide(width=16)[1:]

    with pytest.warns(nano_accel.NanoAccelWarning, match="(?s)a Ray actor.*Nothing is lost"):
        oracle.check(make, 4, shared=False, **ON_RAY)


def whole_batches_run_in_warm_actors():
    pids, nodes, actors = where()
    assert (len(set(nodes)), len(set(actors))) == (2, 3)
    assert where()[0] == pids


def sparsity_and_split_tables_give_the_result_of_one_process():
    jobs.check_sparsity_and_tables(num_processes=4, **ON_RAY)


def changed_data_reaches_every_host():
    data, total = torch.ones(1 << 20), on_ray(lambda data: nano_accel.all_gather(data.sum().item()))
    assert total(data) == [1 << 20] * 3
    data.numpy()[-1] = 8
    assert total(data) == [7 + (1 << 20)] * 3
    on_ray(lambda data: data.mul_(2).sum())(data)
    assert data.sum() == 14 + (2 << 20)


def output_is_live_and_exceptions_keep_their_type():
    class Mine(Exception):
        pass

    class Screen(io.StringIO):
        def write(self, text):
            (FOLDER / "seen").touch()
            return super().write(text)

    @on_ray
    def talk(history):
        print("first", os.environ["SET_IN_THE_DRIVER"])
        eventually((FOLDER / "seen").exists)
        os.write(1, b"native\n")
        logging.getLogger("user").warning("logged")
        warnings.warn("warned", stacklevel=1)
        history.append(1)
        raise Mine("from the actors")

    history, records, os.environ["SET_IN_THE_DRIVER"] = [], io.StringIO(), "line"
    logging.getLogger("user").addHandler(logging.StreamHandler(records))
    with (
        contextlib.redirect_stdout(Screen()) as screen,
        pytest.warns(UserWarning, match="warned"),
        pytest.raises(Mine, match="from the actors") as caught,
    ):
        talk(history)
    assert (screen.getvalue(), records.getvalue()) == ("first line\nnative\n", "logged\n")
    assert history == [1] and "in talk" in str(caught.value.__cause__)


def ctrl_c_keeps_the_training_so_far():
    driver, pids = os.getpid(), where()[0]

    @on_ray
    def train(model, optimizer, loader, epochs):
        while True:
            epochs.append(jobs.train(model, optimizer, loader))
            if len(epochs) == 2 and nano_accel.is_main():
                os.kill(driver, signal.SIGINT)

    _, model, optimizer, loader = jobs.wide()
    epochs = []
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, loader, epochs)
    assert len(epochs) >= 2 and model[4].num_batches_tracked >= 2
    assert where()[0] == pids


def a_lost_actor_is_an_error_and_little_is_lost():
    pids, periodic_writeback.SECONDS = where()[0], 0.0

    @on_ray
    def train(model, optimizer, loader):
        for _ in range(3):
            jobs.train(model, optimizer, loader)
        if nano_accel.is_main():
            os.kill(os.getpid(), signal.SIGKILL)
        nano_accel.barrier()

    _, model, optimizer, loader = jobs.wide(width=16)
    with pytest.raises(WorkerError, match=r"(?s)Worker 0, a Ray actor on .*hold step [1-3]"):
        train(model, optimizer, loader)
    assert optimizer.state
    assert_nothing_is_left(pids)
    periodic_writeback.SECONDS = 45.0


def a_lost_node_is_an_error():
    @on_ray
    def train(model, optimizer, loader):
        while True:
            jobs.train(model, optimizer, loader)
            (FOLDER / "cut the power").touch()

    pids = where()[0]
    with pytest.raises(WorkerError, match="on 10.77.0.2, is lost: its node has not answered"):
        train(*jobs.wide()[1:])
    assert time.time() - (FOLDER / "the power is cut").stat().st_mtime < 30
    assert_nothing_is_left(pids)


@mock.patch.object(ray_placement, "session", object)  # never the same, so Ray is not called
@mock.patch.object(ray_member, "EXIT_SECONDS", 0.01)
def a_node_is_known_as_silent_when_the_lifeline_is_the_last_to_time_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = ray_actor.Endpoint("host", *listener.getsockname(), 0)
        member = ray_member.RayMember(2, ray_member.Placed(None, None, endpoint, 1), "secret", None)
        with member.descriptors:
            member.calls.end.settimeout(0.01)
            with pytest.raises(EOFError):
                member.calls.receive()
            assert "on 127.0.0.1, is lost: its node has not answered" in member.exit_message()


def a_local_cluster_is_started_and_idle_actors_end():
    assert not ray.is_initialized()
    ray_pool.IDLE_SECONDS = 0.5
    assert oracle.check(jobs.wide, 2, **ON_RAY).exchange == "sockets"
    assert_nothing_is_left()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if "RAY_ADDRESS" in os.environ:
        ray.init()
        eventually(lambda: ray.cluster_resources()["CPU"] == 3)
    for name in sys.argv[2:]:
        globals()[name]()
        with open(FOLDER / "held", "a") as done:
            print(name, file=done)
