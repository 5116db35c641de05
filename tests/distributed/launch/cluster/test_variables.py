import socket
import sys

import pytest

import nano_accel
from nano_accel import ConfigError, NanoAccelWarning, WorkerError, accelerate
from nano_accel.distributed.launch.cluster.variables import RankInfo, read

MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", **MASTER}
KUBEFLOW = {"PET_NODE_RANK": "1", "PET_NNODES": "2", **{f"PET_{n}": v for n, v in MASTER.items()}}
INDEXED = {"JOB_COMPLETION_INDEX": "1", "WORLD_SIZE": "2", **MASTER}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7"}


@pytest.mark.parametrize(
    ("backend", "environment", "size"),
    [
        ("subprocess", TORCHRUN, 4),
        ("k8s", TORCHRUN, 4),
        ("k8s", KUBEFLOW, 2),
        ("k8s", {**KUBEFLOW, "PET_NNODES": "2:2"}, 2),
        ("k8s", {**KUBEFLOW, **TORCHRUN}, 4),
        ("k8s", {**KUBEFLOW, "RANK": "1", "WORLD_SIZE": "8"}, 2),
        ("k8s", INDEXED, 2),
    ],
)
def test_each_launchers_variables_give_a_rank_and_a_rendezvous(backend, environment, size):
    assert read(backend, environment) == RankInfo(1, size, "first", 29500)


def pytorch_job(pod, pods=2, per_pod="4"):
    """What Kubeflow's v1 training operator sets in a pod."""
    size = pods * int(per_pod) if per_pod.isdecimal() else pods
    own = {"RANK": pod, "PET_NODE_RANK": pod, "PET_NNODES": pods, "PET_NPROC_PER_NODE": per_pod}
    return {**KUBEFLOW, **MASTER, "WORLD_SIZE": str(size), **{n: str(v) for n, v in own.items()}}


@pytest.mark.parametrize("backend", ["subprocess", "spawn", "k8s"])
class TestKubeflowV1:
    @pytest.mark.parametrize("per_pod", ["1", "4", "auto"])
    @pytest.mark.parametrize("nodes", ["2", "2:2", "1:3"])
    def test_without_torchrun_each_pod_is_one_rank(self, backend, per_pod, nodes):
        pods = [pytorch_job(pod, 2, per_pod) | {"PET_NNODES": nodes} for pod in range(2)]
        assert [read(backend, pod)[:2] for pod in pods] == [(0, 2), (1, 2)]

    def test_a_single_pod_waits_for_nobody(self, backend):
        assert read(backend, pytorch_job(0, pods=1)) == RankInfo(0, 1)

    @pytest.mark.parametrize("more", [{}, {"LOCAL_WORLD_SIZE": "4"}])
    def test_a_launcher_in_the_pod_is_believed(self, backend, more):
        for rank in range(8):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank % 4), **more}
            assert read(backend, pytorch_job(rank // 4) | own)[:2] == (rank, 8)

    @pytest.mark.parametrize("own", [{"RANK": "5"}, {"LOCAL_RANK": "0"}])
    def test_ranks_that_can_not_add_up_are_refused(self, backend, own):
        with pytest.raises(ConfigError, match="(?s)WORLD_SIZE is 8 for 2 pods.*torchrun"):
            read(backend, pytorch_job(1) | own)


@pytest.mark.parametrize("environment", [{}, SLURM, {**SLURM, **MASTER}, INDEXED, {"RANK": "3"}])
def test_other_variables_make_no_group(environment):
    assert read("subprocess", environment) is None


@pytest.mark.parametrize("variables", [KUBEFLOW, INDEXED])
def test_a_pod_names_the_variable_that_is_missing(variables):
    for name in variables:
        with pytest.raises(ConfigError, match=f"needs the variable .*{name}"):
            read("k8s", {**SLURM, **variables, name: ""})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RANK", "4"),
        ("RANK", "-1"),
        ("WORLD_SIZE", "2:4"),
        ("MASTER_PORT", "x"),
        ("MASTER_ADDR", ""),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(ConfigError, match=f"{name} is"):
        read("subprocess", {**TORCHRUN, name: value})


@pytest.fixture
def launched(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def test_a_group_of_one_starts_no_workers(launched):
    launched(RANK=0, WORLD_SIZE=1)
    with pytest.warns(NanoAccelWarning, match="the launcher has started 1") as caught:
        assert accelerate(num_processes=2)(nano_accel.world_size)() == 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"distributed_backend": "ray"}, "plain python"),
        ({"num_processes": 2, "auto_lr": True}, "depends on the count"),
        ({"cpu_for_each_process": [[0]]}, "has 1 lists, but num_processes is 4"),
    ],
)
def test_flags_that_do_not_fit_the_launcher_are_refused(launched, flags, words):
    launched(**TORCHRUN)
    with pytest.raises(ConfigError, match=words):
        accelerate(**flags)(print)()


def test_a_rendezvous_that_is_absent_or_taken_is_an_error(launched):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        launched(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=ours.getsockname()[1])
        for rank, verb in ((1, "reach"), (0, "open")):
            launched(RANK=rank)
            with pytest.raises(WorkerError, match=f"could not {verb} the rendezvous at 127.0.0.1"):
                accelerate(timeout=0.1)(print)()


def test_what_is_not_installed_is_named(monkeypatch):
    """conftest.py has hidden Ray."""
    monkeypatch.setitem(sys.modules, "oneccl_bindings_for_pytorch", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[ray\]"'):
        accelerate(num_processes=2, distributed_backend="ray")(print)()
    with pytest.raises(ConfigError, match="oneccl_bind_pt"):
        accelerate(num_processes=2, process_group_backend="ccl")(print)()
