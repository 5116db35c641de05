"""Reads this process's place in a group from what torchrun or Kubernetes has set."""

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


class Seat(NamedTuple):
    rank: int
    size: int
    # Where the rendezvous is. A group of one needs none.
    address: str = ""
    port: int = 0
    # torchrun runs the store there itself. Otherwise rank 0 does.
    store_is_running: bool = False


def read(backend: str, environment: Mapping[str, str] = os.environ) -> Seat | None:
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

    ranks: tuple[str, ...] = _RANK
    sizes: tuple[str, ...] = _SIZE
    # Kubeflow's WORLD_SIZE counts the ranks that torchrun would start. Without it a pod is one.
    if in_pod and "LOCAL_RANK" not in environment and environment.get("PET_NODE_RANK"):
        ranks, sizes = _RANK[1:], _SIZE[::-1]
    size_name, size_text = find(sizes)
    least, _, most = size_text.partition(":")
    size = _number(size_name, least if least == most else size_text, 1, 1 << 20)
    rank = _number(*find(ranks), 0, size - 1, f", since {size_name} is {size}")
    if size == 1:
        return Seat(0, 1)
    address, port = find(_ADDRESS)[1].strip("[]"), _number(*find(_PORT), 1, 65535)
    return Seat(
        rank, size, address, port, environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )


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


def _number(name: str, text: str, least: int, most: int, why: str = "") -> int:
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ConfigError(
            f"The variable {name} is {text!r}.\n"
            f"Allowed: a whole number from {least} to {most}{why}."
        )
    return int(text)
