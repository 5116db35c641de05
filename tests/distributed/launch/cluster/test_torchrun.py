import time

import oracle
import pytest
import torch
from distributed.launch.cluster import launching, runner_script

pytestmark = pytest.mark.timeout(400)


def torchrun(hosts, ranks_each, tmp_path, script, *arguments, **variables):
    shape = [f"--nnodes={len(hosts)}", f"--nproc-per-node={ranks_each}"]
    agent = [*launching.TORCHRUN, *shape, f"--master-addr={hosts[0].address}"]
    return [
        launching.start(
            host,
            [*agent, f"--node-rank={number}", launching.HERE / script, tmp_path, *arguments],
            tmp_path / host.name,
            **variables,
        )
        for number, host in enumerate(hosts)
    ]


def check(hosts, tmp_path, exchange, checks):
    expected = {"EXPECTED_EXCHANGE": exchange, "EXPECTED_INTERFACE": hosts[0].interface}
    launching.succeed(torchrun(hosts, 2, tmp_path, "ranks_script.py", *checks, **expected))
    for rank in range(2 * len(hosts)):
        assert (tmp_path / f"rank{rank}").read_text().split() == checks


def test_two_hosts_with_two_ranks_each(hosts, tmp_path):
    checks = [
        "collectives_of_every_size_are_exact",
        "loops_give_the_plain_result",
        "sparsity_and_split_tables_give_the_result_of_one_process",
        "every_rank_starts_from_rank_0",
        "only_rank_0_prints_and_nothing_is_left",
        "a_failure_reaches_everyone_and_the_next_call_works",
        "the_users_own_process_group_works_beside_ours",
    ]
    check(hosts, tmp_path, "shared memory, and gloo between 2 hosts", checks)


def test_one_host(hosts, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    hosts[0].cores = sorted({*hosts[0].cores, *hosts[1].cores})
    checks = [
        "the_cores_are_shared_out",
        "loops_give_the_plain_result",
        "a_block_shares_the_models_that_it_makes",
        "other_data_on_one_rank_is_an_error_with_the_fix",
        "an_unseeded_loader_gives_every_rank_the_same_batch",
        "whole_batches_are_sharded_round_robin",
        "only_rank_0_prints_and_nothing_is_left",
        "ccl_is_used_where_its_bindings_import",
    ]
    check(hosts[:1], tmp_path, "shared memory", checks)


@pytest.mark.slow
def test_a_host_that_loses_power_ends_the_other_and_the_runner_resumes(hosts, tmp_path):
    agents = torchrun(hosts, 2, tmp_path, "runner_script.py", tmp_path / "stalled")
    launching.wait_for(tmp_path / "stalled", agents)
    hosts[0].lose_power()  # the rendezvous goes with it
    cut = time.monotonic()
    assert agents[1].wait() != 0
    assert time.monotonic() - cut < 30
    log = agents[1].log.read_text()
    assert "WorkerError: Rank" in log and "is lost: its host has not answered" in log, log

    hosts[0].plug(True)
    launching.succeed(torchrun(hosts, 1, tmp_path, "runner_script.py"))
    uninterrupted, _ = runner_script.train(tmp_path / "control")
    for rank in range(2):
        oracle.assert_same(torch.load(tmp_path / f"rank{rank}.pt"), (uninterrupted, 8))
