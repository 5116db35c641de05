"""What is the machine's fault is never called damage, and never restarts a run."""

import contextlib
import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from every_worker import in_workers
from torch import nn

import nano_accel
from nano_accel import checkpoint
from tests.runner import runs

pytestmark = pytest.mark.filterwarnings("error::nano_accel.NanoAccelWarning")


def train(folder, steps):
    run = runs.build()
    return runs.runner(run, model_dir=folder, max_steps=steps, checkpoint_steps=1).train(run.loader)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.name != ".lock"}


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def allocate_too_much(*args, **kwargs):
    torch.empty(2**60, dtype=torch.uint8)


FAULTS = {
    "allocator": (allocate_too_much, MemoryError, "Memory ran out while .*checkpoint_2.pt"),
    "python": (failing(MemoryError()), MemoryError, "Memory ran out"),
    "c++": (failing(RuntimeError("std::bad_alloc")), MemoryError, "Memory ran out"),
    "files": (failing(OSError(errno.EMFILE, "Too many open files")), OSError, "Too many"),
    "import": (failing(ImportError("failed to map segment")), ImportError, "No damage"),
    "unknown": (failing(RuntimeError("no thread")), RuntimeError, "No damage"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_run_stops_with_its_files_as_they_were_and_resumes_later(tmp_path, name):
    fail, kind, words = FAULTS[name]
    train(tmp_path, 2)
    before = contents(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kind, match=words):
        patch.setattr(torch, "load", fail)
        train(tmp_path, 3)
    assert contents(tmp_path) == before
    assert train(tmp_path, 3).steps == [3]


UNDER_A_LIMIT = """
import resource, sys, psutil
from nano_accel import checkpoint
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**25,) * 2)
checkpoint.load(sys.argv[1])
"""


@pytest.mark.slow
def test_a_real_limit_on_memory_is_named(tmp_path):
    checkpoint.save(path := tmp_path / "a.pt", large=torch.zeros(2**25))
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, path], capture_output=True)
    assert b"MemoryError: Memory ran out" in done.stderr


def test_a_failed_read_at_any_point_is_an_io_error(tmp_path, monkeypatch):
    checkpoint.save(path := tmp_path / "a.pt", value=torch.ones(3))
    data, reads, good_reads = path.read_bytes(), 0, 0

    class Disk(io.BytesIO):
        def read(self, *args):
            return self.count() or super().read(*args)

        def readinto(self, buffer):
            return self.count() or super().readinto(buffer)

        def count(self):
            nonlocal reads
            reads += 1
            if reads > good_reads:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(Path, "open", lambda *args: Disk(data))
    while True:
        try:
            assert checkpoint.load(path)["value"].tolist() == [1, 1, 1]
            break
        except OSError as error:
            assert (error.errno, error.filename) == (errno.EIO, str(path))
        reads, good_reads = 0, good_reads + 1
    assert good_reads > 10


def test_a_folder_that_can_not_be_listed_is_not_empty(tmp_path):
    def denying(lister):
        denied = failing(PermissionError(errno.EACCES, "Permission denied"))
        return lambda path=".": (denied if str(path) == str(tmp_path) else lister)(path)

    train(tmp_path, 2)
    before = contents(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(PermissionError):
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, denying(getattr(os, name)))
        train(tmp_path, 3)
    assert contents(tmp_path) == before


@pytest.mark.linux
def test_a_link_to_a_missing_disk_is_not_passed_over(tmp_path):
    (tmp_path / "checkpoint_5.pt").symlink_to(tmp_path / "unmounted" / "checkpoint_5.pt")
    with pytest.raises(FileNotFoundError, match="checkpoint_5.pt"):
        train(tmp_path, 6)


@pytest.mark.parametrize(("rank", "owner", "name"), [(0, Path, "read_bytes"), (1, torch, "load")])
def test_one_worker_that_runs_out_of_memory_stops_them_all(tmp_path, rank, owner, name):
    def resume(model):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(checkpoint.CheckpointError):
            if nano_accel.rank() == rank:
                patch.setattr(owner, name, allocate_too_much)
            checkpoint.load(tmp_path / "a.pt", model=model)

    checkpoint.save(tmp_path / "a.pt", model=(model := nn.Linear(2, 2)))
    with pytest.raises(MemoryError, match="Memory ran out"):
        in_workers(resume)(model)
