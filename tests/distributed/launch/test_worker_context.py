"""A worker runs in the caller's surroundings, and the pool follows the caller's changes."""

import gc
import importlib
import os
import sys
import threading

import psutil
import pytest
import torch
from every_worker import in_workers
from torch.utils.data import DataLoader

from nano_accel import TransferError, all_gather, all_reduce, api, rank
from nano_accel.distributed.launch import processes


@in_workers
def pids():
    return all_gather(os.getpid())


def test_workers_stay_warm_and_are_pinned_in_their_own_sessions():
    first = pids()
    assert pids() == first
    assert [psutil.Process(pid).cpu_affinity() for pid in first] == pids.report.cores
    assert [os.getsid(pid) for pid in first] == first


def test_the_default_transport_opens_no_port():
    assert [psutil.Process(pid).net_connections("inet") for pid in pids()] == [[], []]


def test_environment_folder_and_arguments_are_those_of_each_call(tmp_path, monkeypatch):
    look = in_workers(lambda: (os.environ.get("RUN_NAME"), os.getcwd(), sys.argv))
    with monkeypatch.context() as patch:
        patch.setenv("RUN_NAME", "first")
        patch.chdir(tmp_path)
        patch.setattr(sys, "argv", ["train.py", "--fast"])
        assert look() == ("first", str(tmp_path), ["train.py", "--fast"])
    assert look() == (None, os.getcwd(), sys.argv)


def test_torchs_modes_are_the_callers_and_do_not_outlast_the_call():
    def modes():
        product = torch.ones(2, 2) @ torch.ones(2, 2)
        grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return product.dtype, grad, torch.is_anomaly_enabled(), torch.backends.mkldnn.enabled

    with torch.no_grad(), torch.autocast("cpu"), torch.autograd.set_detect_anomaly(True):
        assert in_workers(modes)() == modes()
    with torch.inference_mode(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert in_workers(modes)() == modes()
    in_workers(lambda: torch.set_default_dtype(torch.float64))()
    assert in_workers(modes)() == modes()


def test_workers_order_a_set_of_strings_alike():
    orders = in_workers(lambda: all_gather(list({f"class {n}" for n in range(50)})))()
    assert orders[0] == orders[1]


def test_a_loader_may_have_processes_of_its_own():
    loader = DataLoader(torch.arange(6), 2, num_workers=1)
    read = in_workers(lambda loader: [batch.tolist() for batch in loader])
    assert read(loader) == read(loader) == [[0, 1], [4, 5]]


def test_calls_from_threads_queue_and_the_workers_outlive_the_threads():
    add, results = in_workers(lambda value: all_reduce(value, "sum")), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: add(n)})) for n in range(4)]
    before = pids()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: 0, 1: 2, 2: 4, 3: 6} and pids() == before


def test_many_calls_leave_no_descriptors_or_objects_behind():
    @in_workers
    def count(data):
        return psutil.Process().num_fds(), len(gc.get_objects())

    data = torch.zeros(1 << 19)
    counts = [(psutil.Process().num_fds(), *count(data)) for _ in range(40)]
    assert counts[-1][:2] == counts[5][:2] and counts[-1][2] < counts[5][2] + 100


def test_workers_share_one_copy_of_a_large_dataset():
    @in_workers
    def private_bytes(data):
        before = psutil.Process().memory_info()
        data.sum()
        return all_gather(before.rss - before.shared)

    small, large = private_bytes(torch.ones(1)), private_bytes(torch.ones(64 << 20))
    assert max(after - before for before, after in zip(small, large, strict=True)) < 64 << 20


def test_new_workers_take_over_after_a_reload_or_a_start_up_variable(tmp_path, monkeypatch):
    source = "def value():\n    return globals()['HIDDEN']\nHIDDEN = {!r}\n"
    (tmp_path / "edited_module.py").write_text(source.format("old"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_module")
    read = in_workers(lambda: module.value())
    assert read() == "old"
    (tmp_path / "edited_module.py").write_text(source.format("newer"))
    importlib.reload(module)
    assert read() == "newer"
    before = pids()
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    assert set(pids()).isdisjoint(before)


def test_a_module_that_trains_when_imported_does_not_start_workers_for_ever(tmp_path, monkeypatch):
    (tmp_path / "eager_module.py").write_text(
        "from every_worker import in_workers\nin_workers(lambda: None)()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TransferError, match="accelerated call while it is imported"):
        importlib.import_module("eager_module")


def test_gloo_runs_on_loopback_and_recovers_from_a_failure():
    over_gloo = in_workers(process_group_backend="gloo")

    @over_gloo
    def gather(fail):
        if fail and rank() == 1:
            raise KeyError("lost")
        addresses = {each.laddr.ip for each in psutil.Process().net_connections("inet")}
        return [len(part) for part in all_gather(b"x" * 100_000)], addresses

    with pytest.raises(KeyError, match="lost"):
        gather(True)
    lengths, addresses = gather(False)
    assert lengths == [100_000] * 2 and addresses <= {"127.0.0.1", "::1"}
    assert gather.report.exchange == "gloo"


def test_a_worker_can_find_the_package_whatever_the_callers_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    (folder,) = processes._path()
    assert os.path.samefile(os.path.join(folder, "nano_accel/api.py"), api.__file__)
