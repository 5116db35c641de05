"""Runs a call in several processes: warm workers, Ray actors, or an outside launcher's ranks.

split/ has the workers of split mode, which get recorded calls. In whole-batch mode caller.py is one
side of a call and worker.py the other, and ddp/transfer/ sends objects and writes the changes back.
cluster/ has what more than one machine needs. None of it is imported before a call needs it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from nano_accel.config.flags import Config, check_cores
from nano_accel.distributed.comm import ccl
from nano_accel.distributed.launch.cluster import variables
from nano_accel.engine import execute
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError, NanoAccelWarning
from nano_accel.report import WHOLE_BATCHES
from nano_accel.system import operating_system

__all__ = ["as_rank", "fit_to_the_system", "repeats_function", "run", "settled", "shutdown", "team"]


def settled(config: Config) -> Config:
    """`config` with the process count of the outside launcher, if there is one."""
    if config.process_group_backend == "ccl":
        ccl.require()
    if rank_info := _rank_info(config):
        _check_under_launcher(config, rank_info)
        config = dataclasses.replace(config, num_processes=rank_info.size, counted_by="launcher")
    check_cores(config.num_processes, config.cpu_for_each_process)
    return config


def fit_to_the_system(job: Job) -> None:
    """Workers need Linux. In split mode one process gives the same result, so it stands in."""
    if operating_system.IS_LINUX:
        return
    config, system = job.config, operating_system.NAME
    is_launched = config.counted_by == "launcher" and config.num_processes > 1
    if is_launched or config.distributed_backend in ("ray", "k8s"):
        raise ConfigError(
            f"torchrun, Ray and Kubernetes need Linux here, and this is {system}.\n"
            "Run the script with plain python, and leave `distributed_backend` out."
        )
    if job.mode == WHOLE_BATCHES:
        raise ConfigError(
            "Whole-batch mode (auto_lr=True, split_batches=False or a DistributedSampler) needs "
            f"Linux, and this is {system}.\nLeave these out, or pass num_processes=1."
        )
    if config.num_processes > 1 or config.counted_by == "measuring" or config.cpu_for_each_process:
        job.report.why_one_process = f"workers and pinning need Linux, and this is {system}"
        alone = {"num_processes": 1, "counted_by": "user", "cpu_for_each_process": None}
        job.config = dataclasses.replace(config, **alone)  # type: ignore[arg-type]


def repeats_function(job: Job) -> bool:
    """Whether several processes run the function, and not just this one."""
    is_launched = job.config.num_processes > 1 and _rank_info(job.config) is not None
    return is_launched or job.mode == WHOLE_BATCHES


@contextlib.contextmanager
def team(job: Job) -> Iterator[None]:
    """Gives the job workers for its shared calls, if it is to have any."""
    if job.config.num_processes == 1:
        yield
        return
    from nano_accel.distributed.launch.split.team import CallerTeam

    with contextlib.closing(CallerTeam(job, _split_spec(job.config))) as job.team:
        yield


def _split_spec(config: Config) -> Any:
    if config.distributed_backend == "ray":
        from nano_accel.distributed.launch.cluster import ray_split

        return ray_split.RaySplitSpec.of(config)
    from nano_accel.distributed.launch.split.pool import SplitPoolSpec

    return SplitPoolSpec.of(config)


def as_rank(job: Job) -> contextlib.AbstractContextManager[None]:
    from nano_accel.distributed.launch.cluster import external

    rank_info = _rank_info(job.config)
    assert rank_info is not None
    return external.as_rank(rank_info, job)


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """In every process."""
    if _rank_info(job.config):
        with as_rank(job):
            return execute.run(job, function, args, kwargs)
    if job.config.distributed_backend == "ray":
        from nano_accel.distributed.launch.cluster import ray_pool

        return ray_pool.run(job, function, args, kwargs)
    from nano_accel.distributed.launch import caller

    return caller.run(job, function, args, kwargs)


def shutdown() -> None:
    """Ends the warm workers and frees their memory. The next call starts new ones.

    >>> nano_accel.shutdown()
    """
    if f"{__name__}.warm" in sys.modules:
        from nano_accel.distributed.launch import warm

        with warm.current.exclusive():
            warm.current.close()


def _rank_info(config: Config) -> variables.RankInfo | None:
    """num_processes=1 is how a rank makes a call alone."""
    alone = config.counted_by == "user" and config.num_processes == 1
    return None if alone else variables.read(config.distributed_backend)


def _check_under_launcher(config: Config, rank_info: variables.RankInfo) -> None:
    if config.distributed_backend == "ray":
        raise ConfigError(
            'distributed_backend="ray" starts workers, but RANK and WORLD_SIZE say that a launcher '
            "has started them.\nRun the script with plain python, or leave the flag out."
        )
    if config.counted_by != "user" or config.num_processes == rank_info.size:
        return
    mismatch = (
        f"num_processes is {config.num_processes}, but the launcher has started {rank_info.size}"
    )
    if config.whole_batches:
        raise ConfigError(
            f"{mismatch}, and with whole batches the result depends on the count.\n"
            "Leave num_processes out, or make the two equal."
        )
    if rank_info.rank == 0:
        message = f"{mismatch}, so those run the call. Leave num_processes out to take its count."
        warnings.warn(message, NanoAccelWarning, stacklevel=6)
