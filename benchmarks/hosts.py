"""Our step against DDP's, on two hosts joined by a 1 Gbit/s link.

    sudo .venv/bin/python -m benchmarks.hosts

The hosts are network namespaces with half of the cores each, and torchrun starts the ranks.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import hosts_network, peers, suite, workloads
from benchmarks.markdown import table
from nano_accel import accelerate
from nano_accel.system import cpus


def compare(name: str, steps: int, rounds: int) -> list[str]:
    """The two take turns, with the same cores, samples, global batch and optimizer."""
    ours = accelerate(workloads.train)
    own_objects = workloads.build(name, steps)
    place = peers.Place(False, dist.get_world_size(), dist.get_rank(), "")
    ddp = peers.tuned(place, suite.build(name, steps))
    times: dict[str, list[float]] = {"ours": [], "ddp": []}

    def note(who: str, result: dict[str, Any]) -> None:
        times[who] += (1000 * (b - a) for a, b in itertools.pairwise(result["clock"]))

    for turn in range(rounds + 1):
        if turn == 1:  # the first turn warms up
            times = {who: [] for who in times}
        note("ours", ours(*own_objects))
        torch.set_num_threads(ours.report.threads)
        with cpus.pinned(ours.report.cores[dist.get_rank()]):
            note("ddp", ddp())
    own, theirs = (statistics.median(times[who]) for who in ("ours", "ddp"))
    return [name, f"{own:.0f}", f"{theirs:.0f}", f"{theirs / own:.2f}"]


def as_rank(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    rows = [compare(name, options.steps, options.rounds) for name in options.workloads]
    if dist.get_rank() == 0:
        print(f"{cpus.name()}; torch {torch.__version__}; {options.rate}; median ms a step")
        print(table(["workload", "ours", "DDP", "DDP / ours"], rows))
    dist.destroy_process_group()


def launch(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(hosts_network.two_hosts())
            for host in hosts:
                host.shape(options.rate)
        except hosts_network.Unavailable as error:
            sys.exit(f"The hosts can't be made: {error}")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += [f"--nproc-per-node={options.ranks}", f"--master-addr={hosts[0].address}"]
        agents = [
            host.start(
                [*torchrun, f"--node-rank={number}", "-m", "--", "benchmarks.hosts", *sys.argv[1:]],
                env={
                    **os.environ,
                    "GLOO_SOCKET_IFNAME": host.interface,
                    "TORCH_CPP_LOG_LEVEL": "ERROR",
                },
            )
            for number, host in enumerate(hosts)
        ]
        while None in (statuses := [agent.poll() for agent in agents]) and not any(statuses):
            time.sleep(0.5)
        return int(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.NAMES, default=["resnet", "gpt"]
    )
    parser.add_argument("--rate", default="1gbit", help="as tc spells it")
    parser.add_argument("--ranks", type=int, default=1, help="on each host")
    parser.add_argument("--steps", type=int, default=12, help="in a turn; at least 2")
    parser.add_argument("--rounds", type=int, default=4, help="turns that are timed")
    options = parser.parse_args()
    if "RANK" in os.environ:
        as_rank(options)
    else:
        sys.exit(launch(options))


if __name__ == "__main__":
    main()
