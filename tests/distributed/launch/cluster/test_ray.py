"""Ray runs only inside the namespaces: at its start it asks for the cloud's metadata address."""

import importlib.metadata
import os
import secrets
import sys
import tempfile
from pathlib import Path

import pytest
from distributed.launch.cluster import launching

SCRIPT = [sys.executable, launching.HERE / "ray_script.py"]
HAS_RAY = any(importlib.metadata.distributions(name="ray"))
pytestmark = [
    pytest.mark.skipif(not HAS_RAY, reason="Ray is not installed"),
    pytest.mark.timeout(500),
]


@pytest.fixture
def quiet(hosts):
    """Ray's folder holds sockets, whose paths must be short."""
    for host in hosts:  # Ray has many processes, and counts CPUs by itself
        host.cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        yield {"RAY_USAGE_STATS_ENABLED": 0, "RAY_TMPDIR": folder, **token}
        for host in hosts:
            host.kill()


def test_a_cluster_of_two_nodes(hosts, quiet, tmp_path):
    checks = [
        "a_cluster_that_is_too_small_is_an_error",
        "loops_give_the_plain_result",
        "sparsity_and_split_tables_give_the_result_of_one_process",
        "a_lost_actor_of_split_mode_loses_nothing",
        "whole_batches_run_in_warm_actors",
        "changed_data_reaches_every_host",
        "output_is_live_and_exceptions_keep_their_type",
        "ctrl_c_keeps_the_training_so_far",
        "a_lost_actor_is_an_error_and_little_is_lost",
        "a_lost_node_is_an_error",
    ]
    address = f"{hosts[0].address}:6379"
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    roles = [
        ["--head", "--num-cpus=2", "--include-dashboard=false"],
        [f"--address={address}", "--num-cpus=1"],
    ]
    started = []
    for host, role in zip(hosts, roles, strict=True):
        own = [f"--node-ip-address={host.address}", "--object-store-memory=80000000"]
        started.append(launching.start(host, [*ray, *role, *own], tmp_path / host.name, **quiet))
        launching.wait_for(Path(quiet["RAY_TMPDIR"], "ray", "ray_current_cluster"), started)
    command = [*SCRIPT, tmp_path, *checks]
    driver = launching.start(hosts[0], command, tmp_path / "log", RAY_ADDRESS=address, **quiet)
    launching.wait_for(tmp_path / "cut the power", [*started, driver])
    (tmp_path / "the power is cut").touch()
    hosts[1].lose_power()
    launching.succeed([driver])
    assert (tmp_path / "held").read_text().split() == checks


@pytest.mark.slow
def test_without_a_cluster_a_local_one_is_started(hosts, quiet, tmp_path):
    checks = [
        "a_node_is_known_as_silent_when_the_lifeline_is_the_last_to_time_out",
        "a_local_cluster_is_started_and_idle_actors_end",
    ]
    command = [*SCRIPT, tmp_path, *checks]
    size = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    launching.succeed([launching.start(hosts[0], command, tmp_path / "log", **quiet, **size)])
    assert (tmp_path / "held").read_text().split() == checks
