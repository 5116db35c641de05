"""Workers as guests of a machine: its limits, other jobs, and what is left afterwards."""

import contextlib
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from every_worker import in_workers
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, TensorDataset

import nano_accel
from nano_accel import ConfigError, all_gather
from nano_accel.distributed.launch import claims
from nano_accel.system import cpus


def test_more_workers_than_the_memory_holds_are_refused_before_one_starts(monkeypatch):
    monkeypatch.setattr(cpus, "memory_limit", lambda: 4 << 30)
    before = set(psutil.Process().children())
    with pytest.raises(ConfigError, match="num_processes is 200, but each worker needs"):
        in_workers(num_processes=200)(lambda: None)()
    assert set(psutil.Process().children()) <= before


def test_more_workers_than_the_open_file_limit_allows_are_refused():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    nano_accel.shutdown()
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        with pytest.raises(ConfigError, match="ulimit -n"):
            in_workers(num_processes=5)(lambda: None)()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_forbidden_core_is_refused():
    with pytest.raises(ConfigError, match="may not use"):
        in_workers(cpu_for_each_process=[[0], [99999]])(lambda: None)()


def test_a_nested_call_is_part_of_the_outer_one():
    inner = in_workers(num_processes=3)(lambda: all_gather(nano_accel.rank()))
    assert in_workers(lambda: inner())() == [0, 1]


@pytest.mark.linux
def test_shared_memory_is_anonymous_and_only_its_owner_may_open_it():
    pid = in_workers(lambda data: os.getpid())(torch.ones(1 << 20))
    shared = []
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the worker is still closing the call's files
            found = file.stat()
            if os.readlink(file).startswith("/memfd:nano_accel"):
                shared.append(found)
    assert shared and {(stat.S_IMODE(s.st_mode), s.st_nlink) for s in shared} == {(0o600, 0)}


def process_state(model, optimizer, loader):
    numbers = sorted(signal.valid_signals())
    return {
        "handlers": [signal.getsignal(number) for number in numbers],
        "environment": dict(os.environ),
        "affinity": cpus.allowed(),
        "threads": (torch.get_num_threads(), set(threading.enumerate())),
        "files": psutil.Process().num_fds(),
        "patches": (dict(vars(DataLoader)), dict(vars(torch.autograd)), torch.save, open),
        "tensor": dict(vars(torch.Tensor)),
        "step hooks": [dict(v) for n, v in vars(optimizers).items() if n.startswith("_global_")],
        "objects": [(type(o), set(vars(o))) for o in (*model.modules(), optimizer, loader)],
        "weights": [(type(p), p.dtype, p.stride(), dict(vars(p))) for p in model.parameters()],
        "settings": [{**group, "params": None} for group in optimizer.param_groups],
    }


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("cores", [1, 2])
def test_nothing_is_left_in_the_process_or_on_the_objects(cores, ending):
    def train(model, optimizer, loader, ending):
        for (inputs,) in loader:
            model(inputs).sum().backward()
            if ending and optimizer.state:
                raise ending
            optimizer.step()

    def objects():
        model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 1))
        loader = DataLoader(TensorDataset(torch.randn(16, 2, 3, 3)), 4)
        return model, torch.optim.Adam(model.parameters()), loader

    flags = {"cpu_for_each_process": [cpus.allowed()[:1]]} if cores == 1 else {}
    fast = in_workers(train, num_processes=cores, channels_last=True, precision=64, **flags)
    fast(*objects(), None)
    used = objects()
    before = process_state(*used)
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        fast(*used, ending)
    assert process_state(*used) == before


CLAIMING = """
import os, sys
from nano_accel.distributed.launch import claims

def choose(taken):
    return ((min(range(1000, 1100), key=taken.__getitem__),),)

print("ready", flush=True)
sys.stdin.readline()
for _ in range(6):
    if os.fork() == 0:
        with claims.claimed(choose) as cores:
            os.write(1, b"%d\\n" % cores[0][0])
            sys.stdin.read()
        os._exit(0)
for _ in range(6):
    os.wait()
"""


@pytest.mark.linux
def test_jobs_that_start_together_claim_different_cores_until_they_end():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLAIMING], **pipes) as jobs:
        jobs.stdout.readline()
        print("go", file=jobs.stdin, flush=True)
        chosen = sorted(int(jobs.stdout.readline()) for _ in range(6))
        assert chosen == list(range(1000, 1006)) and claims.taken()[1005] == 1
    assert claims.taken()[1005] == 0


@pytest.mark.linux
def test_a_pool_moves_off_the_cores_of_another_job(start_script):
    # This machine may have two cores, so the script is told of eight, and of a quota of two.
    script = start_script("""
        from nano_accel.config.flags import Config
        from nano_accel.distributed.launch import claims, pool
        from nano_accel.system import cpus

        cpus.allowed, cpus.quota, cpus.busy = lambda: list(range(2000, 2008)), lambda: 2, list
        kind = pool.PoolSpec.of(Config(num_processes=2))
        with claims.claimed(kind.choose) as cores:
            print([list(own) for own in cores])
    """)
    with claims.claimed(lambda taken: ((2000,), (2002,))):
        output, errors = script.communicate(timeout=120)
    assert (json.loads(output), errors) == ([[2001], [2003]], "")


def test_without_affinity_or_memory_files_workers_run_unpinned_and_say_so(
    start_script, survivors, tmp_path
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os, fcntl\n"
        "for name in 'sched_setaffinity', 'memfd_create', 'posix_fallocate':\n"
        "    vars(os).pop(name, None)\n"
        "vars(fcntl).pop('F_SETSIG', None)\n"
    )
    script = start_script("""
        import os, runpy
        runpy.run_path("site/sitecustomize.py")
        os.mkdir("temporary")
        os.environ.update(PYTHONPATH="site", TMPDIR=os.path.abspath("temporary"))
        import torch, nano_accel
        from every_worker import in_workers

        @in_workers
        def total(data):
            assert not hasattr(os, "memfd_create")
            pids = nano_accel.all_gather(os.getpid())
            return nano_accel.all_reduce(data, "sum").sum().item(), pids

        value, pids = total(torch.ones(1 << 20))
        assert value == 2 << 20 and not total.report.pinned and "not pinned" in str(total.report)
        assert os.listdir("temporary") == []
        print(pids, flush=True)
        os.kill(os.getpid(), 9)
    """)
    output, errors = script.communicate(timeout=120)
    assert errors == "" and survivors(json.loads(output)) == []


SMALL_SHM = """
import torch, nano_accel
from every_worker import in_workers

@in_workers
def double(data):
    return nano_accel.all_reduce(data, "sum")

assert double(torch.ones(20 << 20)).eq(2).all()
"""


@pytest.mark.linux
def test_80_mb_go_there_and_back_with_a_64_mb_dev_shm():
    mounting = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounting, "sh"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("this user may not mount a file system")
    tests = Path(__file__).parents[2]
    subprocess.run([*command, sys.executable, "-c", SMALL_SHM], cwd=tests, check=True, timeout=120)
