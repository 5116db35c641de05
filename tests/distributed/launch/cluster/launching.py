"""Starts this folder's scripts on hosts, and follows them."""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def start(host, command, log, **variables):
    """The output goes to a file: a pipe that nobody reads would fill."""
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests", *variables.pop("path", ())]))
    environment = {**os.environ, "PYTHONPATH": path, **{n: str(v) for n, v in variables.items()}}
    with open(log, "w") as output:
        process = host.start(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    process.log = log
    return process


def logs(processes):
    return "\n".join(process.log.read_text()[-4000:] for process in processes)


def succeed(processes):
    """Ends as soon as one fails, since the others might wait long for it."""
    while any(process.poll() is None for process in processes):
        assert not any(process.poll() for process in processes), logs(processes)
        time.sleep(0.1)
    assert not any(process.returncode for process in processes), logs(processes)


def wait_for(path, processes):
    while not path.exists():
        assert all(process.poll() is None for process in processes), logs(
            process for process in processes if process.poll() is not None
        )
        time.sleep(0.05)
