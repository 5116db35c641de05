import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("ranks_script.py")
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def test_two_hosts_with_two_ranks_each(hosts, tmp_path):
    checks = [
        "exchanges_of_every_size_are_exact",
        "loops_give_the_plain_result",
        "sparsity_and_split_tables_give_the_result_of_one_process",
        "every_rank_starts_from_rank_0",
        "only_rank_0_speaks_and_nothing_is_left",
        "a_failure_reaches_everyone_and_the_next_call_works",
        "the_users_own_process_group_works_beside_ours",
    ]
    expected = {
        "EXPECTED_EXCHANGE": "shared memory, and gloo between 2 hosts",
        "EXPECTED_INTERFACE": hosts[0].interface,
    }
    group = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"]
    agents = [
        host.start(
            [*TORCHRUN, *group, f"--node-rank={number}", SCRIPT, tmp_path, *checks],
            env={**ENVIRONMENT, **expected},
            **OUTPUT,
        )
        for number, host in enumerate(hosts)
    ]
    logs = [agent.communicate()[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], "\n".join(logs)
    for rank in range(4):
        assert (tmp_path / f"rank{rank}").read_text().split() == checks
