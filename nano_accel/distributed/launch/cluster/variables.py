"""Reads the rank, world size and rendezvous from the variables that torchrun or Kubernetes sets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from nano_accel.errors import ConfigError

# In the order of preference: torchrun's, Kubeflow's, and an Indexed Job's.
_RANK = "RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX"
_SIZE = "WORLD_SIZE", "PET_NNODES"
_ADDRESS = "MASTER_ADDR", "PET_MASTER_ADDR"
_PORT = "MASTER_PORT", "PET_MASTER_PORT"
_MAX_SIZE = 1 << 20


class RankInfo(NamedTuple):
    rank: int
    size: int
    # Where the rendezvous is. A group of one needs none.
    address: str = ""
    port: int = 0
    # torchrun runs the store there itself. Otherwise rank 0 does.
    store_is_running: bool = False


def read(backend: str, environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """None if no launcher has started this process."""
    in_pod = backend == "k8s"
    if not in_pod and not (environment.get("RANK") and environment.get("WORLD_SIZE")):
        return None

    def find(names: tuple[str, ...]) -> tuple[str, str]:
        names = names if in_pod else names[:1]
        for name in names:
            if value := environment.get(name, "").strip():
                return name, value
        raise ConfigError(_missing(names, in_pod))

    size_name, size_text = _pods(environment) or find(_SIZE)
    minimum, _, maximum = size_text.partition(":")
    size = _number(size_name, minimum if minimum == maximum else size_text, 1, _MAX_SIZE)
    rank = _number(*find(_RANK), 0, size - 1, f", since {size_name} is {size}")
    if size == 1:
        return RankInfo(0, 1)
    address, port = find(_ADDRESS)[1].strip("[]"), _number(*find(_PORT), 1, 65535)
    return RankInfo(
        rank, size, address, port, environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )


def _pods(environment: Mapping[str, str]) -> tuple[str, str] | None:
    """The name and value of the pod count, in a Kubeflow pod whose only rank is this process.

    The v1 operator's RANK is the pod's index, but its WORLD_SIZE is pods times nprocPerNode. It
    counts on torchrun to start those processes, and to set both variables again.
    """
    pod, rank, size, nodes, per_pod = (
        environment.get(name, "").strip()
        for name in ("PET_NODE_RANK", "RANK", "WORLD_SIZE", "PET_NNODES", "PET_NPROC_PER_NODE")
    )
    if not (pod and rank and size.isdecimal()) or "LOCAL_WORLD_SIZE" in environment:
        return None
    if not nodes.isdecimal():  # an elastic job's range
        nodes = str(int(size) // max(int(per_pod), 1)) if per_pod.isdecimal() else size
    if int(size) <= int(nodes):
        return None
    local_rank = environment.get("LOCAL_RANK")
    if local_rank is None and rank == pod:
        return "the number of pods", nodes
    if local_rank is None or (local_rank == "0" and rank == pod != "0"):
        raise ConfigError(
            f"WORLD_SIZE is {size} for {nodes} pods, but RANK is {rank} and LOCAL_RANK is "
            f"{local_rank or 'not set'} in pod {pod}, so the ranks would never all come.\n"
            "Make torchrun the pod's command. For one rank in each pod, set neither variable."
        )
    return None


def _missing(names: tuple[str, ...], in_pod: bool) -> str:
    if in_pod:
        return (
            f'distributed_backend="k8s" needs the variable {" or ".join(names)}, which is not '
            "set.\nAdd it to the pod's `env`, as examples/kubernetes/job.yaml does."
        )
    return (
        f"RANK and WORLD_SIZE say that this process is one of a group, but {names[0]} is not set."
        "\nSet it, start the script with torchrun, or unset RANK to train alone."
    )


def _number(name: str, text: str, minimum: int, maximum: int, why: str = "") -> int:
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        raise ConfigError(
            f"The variable {name} is {text!r}.\n"
            f"Allowed: a whole number from {minimum} to {maximum}{why}."
        )
    return int(text)
