import os
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel import ConfigError
from nano_accel.system import cpus
from nano_accel.system.cpus import Core


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def machine(root, threads):
    """`threads` gives the node and the siblings of each hardware thread."""
    for cpu, (node, siblings) in enumerate(threads):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        write(folder, {"topology/thread_siblings_list": siblings})
        (folder / f"node{node}").mkdir()
    return cpus.physical_cores(range(len(threads)), root)


@pytest.mark.linux
def test_ten_cores_give_three_processes_three_each(tmp_path):
    cores = machine(tmp_path, [(0, str(cpu)) for cpu in range(10)])
    assert cpus.partition(cores, 3) == [(0, 1, 2), (3, 4, 5), (6, 7, 8)]


@pytest.mark.parametrize(
    ("siblings", "core_sets"),
    [(["0,2", "1,3", "0,2", "1,3"], [(0,), (1,)]), (["0-1", "0-1", "2-3", "2-3"], [(0,), (2,)])],
)
@pytest.mark.linux
def test_two_workers_never_get_the_threads_of_one_core(tmp_path, siblings, core_sets):
    assert cpus.partition(machine(tmp_path, [(0, each) for each in siblings]), 2) == core_sets


@pytest.mark.linux
def test_a_cpuset_may_hold_only_the_second_thread_of_a_core(tmp_path):
    machine(tmp_path, [(0, "0,2"), (0, "1,3"), (0, "0,2"), (0, "1,3")])
    assert cpus.physical_cores([1, 2, 3], tmp_path) == [Core(0, 1), Core(0, 2)]


@pytest.mark.linux
def test_each_worker_stays_in_one_numa_node(tmp_path):
    cores = machine(tmp_path, [(cpu % 2, str(cpu)) for cpu in range(10)])
    assert cpus.partition(cores, 2) == [(0, 2, 4, 6, 8), (1, 3, 5, 7, 9)]
    assert cpus.partition(cores, 4) == [(0, 2), (4, 6), (1, 3), (5, 7)]


def test_without_sysfs_each_thread_is_a_core(tmp_path):
    assert cpus.physical_cores([1, 0], tmp_path) == [Core(0, 0), Core(0, 1)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    nodes=st.lists(st.integers(0, 3), min_size=1, max_size=24),
    count=st.integers(1, 12),
    limit=st.none() | st.integers(1, 30),
)
def test_shares_are_equal_within_the_quota_and_apart_while_cores_last(nodes, count, limit):
    cores = sorted(Core(node, cpu) for cpu, node in enumerate(nodes))
    core_sets = cpus.partition(cores, count, limit)
    each = max(min(len(cores), limit or len(cores)) // count, 1)
    assert list(map(len, core_sets)) == [each] * count
    assert len(set().union(*core_sets)) == min(each * count, len(cores))


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        ("3:cpu,cpuacct:/a", version_1("cpu,cpuacct/a", "400000"), 4),
        ("3:cpu,cpuacct:/a", version_1("cpu,cpuacct/a", "-1"), None),
        ("4:memory:/x\n3:cpu:/docker/abc\n0::/", version_1("cpu", "200000"), 2),
        ("3:cpuacct,cpu:/", version_1("cpu", "200000"), 2),
        ("3:cpuset:/", version_1("cpu", "200000"), None),
        ("", {}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cores):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpus.quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("cpuinfo", "bf16"),
    [
        ("vendor_id\t: AuthenticAMD\nflags\t: avx2 avx512_bf16\n\nflags\t: none", True),
        ("vendor_id\t: GenuineIntel\nflags\t: avx2 avx512f", False),
        ("processor\t: 0\nFeatures\t: fp asimd bf16", True),
        ("", False),
    ],
)
@pytest.mark.linux
def test_features_are_read_on_x86_and_arm(tmp_path, monkeypatch, cpuinfo, bf16):
    write(tmp_path, {"proc/cpuinfo": cpuinfo})
    monkeypatch.setattr(cpus, "ROOT", tmp_path)
    monkeypatch.setattr(cpus, "_cpuinfo", cpus._cpuinfo.__wrapped__)
    assert cpus.has_native(torch.bfloat16) == bf16
    assert cpus.has_native(torch.float32)
    assert cpus.name()


@pytest.mark.linux
def test_each_kind_of_arm_core_has_a_name_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "ROOT", tmp_path)
    for cached in ("_cpuinfo", "_arm_cores"):
        monkeypatch.setattr(cpus, cached, getattr(cpus, cached).__wrapped__)
    core, names = "Features\t: asimd\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n", []
    for parts in (["0xd0c"], ["0xd40"], ["0xd0c", "0xd40"], ["0xd0c", "0xd0c"]):
        write(tmp_path, {"proc/cpuinfo": "".join(map(core.format, parts))})
        names.append(cpus.name())
    assert len(set(names)) == 3
    assert names[0] == names[-1]


def test_the_tightest_memory_limit_counts(tmp_path):
    assert cpus.memory_limit(tmp_path) is None
    write(tmp_path, {"proc/self/cgroup": "0::/pod/job"})
    write(tmp_path / "sys/fs/cgroup", {"pod/memory.max": "4096", "pod/job/memory.max": "max"})
    assert cpus.memory_limit(tmp_path) == 4096


@given(
    load=st.lists(st.integers(0, 2), min_size=1, max_size=16),
    count=st.integers(1, 6),
    limit=st.none() | st.integers(1, 16),
)
def test_a_second_job_gets_as_many_cores_and_no_taken_one_while_another_is_free(load, count, limit):
    cores = [Core(cpu % 2, cpu) for cpu in range(len(load))]
    alone, second = (
        cpus.partition(cores, count, limit, each) for each in ({}, dict(enumerate(load)))
    )
    assert list(map(len, second)) == list(map(len, alone))
    used = {cpu for own in second for cpu in own}
    assert len(used) == len({cpu for own in alone for cpu in own})
    unused = [load[cpu] for cpu in range(len(load)) if cpu not in used]
    assert max(load[cpu] for cpu in used) <= min(unused, default=2)


def test_a_core_outside_the_affinity_mask_is_refused():
    first = cpus.allowed()[0]
    assert cpus.assign(1, [(first,)]) == [(first,)]
    with pytest.raises(ConfigError, match=r"names cores \[99999\]"):
        cpus.assign(2, [(first,), (99999,)])


@pytest.mark.skipif(not cpus.CAN_PIN, reason="this system can't pin")
def test_pinning_moves_every_thread_and_moves_it_back():
    before, done = cpus.allowed(), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        with cpus.pinned(before[-1:]):
            assert os.sched_getaffinity(thread.native_id) == os.sched_getaffinity(0) == {before[-1]}
        assert os.sched_getaffinity(thread.native_id) == os.sched_getaffinity(0) == set(before)
    finally:
        done.set()
        thread.join()
