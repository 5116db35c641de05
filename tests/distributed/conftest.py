from __future__ import annotations

import functools
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from every_worker import in_workers

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=[None, "gloo"], ids=["shared memory", "gloo"])
def over_each_backend(request):
    return functools.partial(in_workers, process_group_backend=request.param)


@pytest.fixture
def start_script(tmp_path):
    """Starts Python on a script's text, in its own folder, and ends it after the test."""
    started = []

    def start(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        process = subprocess.Popen(
            [sys.executable, "-u", "script.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def survivors():
    """Those of some process ids that still run after a wait that is ample on a busy machine."""

    def runs(pid):
        try:
            process = psutil.Process(pid)
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except psutil.NoSuchProcess:
            return False

    def wait(pids):
        deadline = time.monotonic() + 30
        while any(map(runs, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return list(filter(runs, pids))

    return wait
