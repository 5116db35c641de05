"""SIGKILL at random moments. With NANO_ACCEL_KILLS=20, two processes get as many as one."""

import contextlib
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.oracle import assert_same
from tests.runner import runs

STEPS_A_KILL = 12


def read_until(server, pattern):
    for line in server.stdout:
        if match := re.match(pattern, line):
            return int(match[1])
        assert not line.startswith("ended"), line
    raise AssertionError("the server has gone")


def start(server, folder):
    print(folder, file=server.stdin, flush=True)
    return psutil.Process(read_until(server, r"started (\d+)"))


def kill_in_a_save(processes, folder):
    """Freezes the run when a draft appears, and kills it if the draft is still there."""
    while processes[0].is_running():
        if any(folder.glob(".checkpoint_*")):
            for process in processes:
                process.suspend()
            time.sleep(0.05)
            caught = any(folder.glob(".checkpoint_*"))
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill() if caught else process.resume()
            if caught:
                return


@pytest.mark.linux
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "processes, kills",
    [(1, 6), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, 20), (2, 2)])],
)
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_equal(tmp_path, processes, kills):
    kills = int(os.environ.get("NANO_ACCEL_KILLS", kills))
    steps, chance, folder = STEPS_A_KILL * kills + 60, random.Random(0), tmp_path / "killed"
    with subprocess.Popen(
        [sys.executable, "-m", "tests.runner.killed", str(processes), str(steps)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        for number in range(kills):
            caller = start(server, folder)
            if number % 5 == 4:  # while it finds its place again
                read_until(server, r"Starting at step (\d+)")
            else:
                for _ in range(chance.randint(1 if number else 4, 6)):  # step 3 is saved
                    read_until(server, r"step (\d+)")
            if number % 3 == 0:
                kill_in_a_save([caller, *caller.children(recursive=True)], folder)
            else:
                time.sleep(chance.uniform(0, 0.04))
                caller.kill()
            assert read_until(server, r"ended (\S+)") == -9
            for step in runs.saved_steps(folder)[-1:]:
                assert torch.load(folder / f"checkpoint_{step}.pt")["global_step"] == step
        assert 0 < runs.saved_steps(folder)[-1] < steps
        for each in (folder, tmp_path / "whole"):
            start(server, each)
            assert read_until(server, r"ended (\S+)") == 0
    assert_same(torch.load(folder / "final.pt"), torch.load(tmp_path / "whole" / "final.pt"), 0)
    assert not any(folder.glob("*.tmp"))
