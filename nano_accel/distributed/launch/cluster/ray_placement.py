"""Connects to Ray, and reserves CPUs for the workers in a placement group."""

from __future__ import annotations

import contextlib
from typing import Any

from nano_accel.errors import ConfigError
from nano_accel.system import random_state

try:
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group
except ImportError as error:
    raise ConfigError(
        f'distributed_backend="ray" needs Ray, which does not import ({error}).\n'
        'In a clone of nano_accel, run: pip install ".[ray]"'
    ) from error

# Ray grants free CPUs at once. The longer wait is for those that another task is about to free.
_FREE_SECONDS, _BUSY_SECONDS = 2.0, 10.0


def connect() -> None:
    """The user's cluster if there is one, or else what `ray.init()` finds or starts."""
    if not ray.is_initialized():
        with random_state.kept():
            ray.init(include_dashboard=False)


def session() -> Any:
    """Differs after `ray.shutdown()`, when a call on an old handle would start a new cluster."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def even_share(count: int) -> int:
    """The most CPUs that each of `count` workers can have on one node. 0 if they don't fit."""
    nodes = _nodes()
    fitting = (
        n for n in range(max(nodes, default=0), 0, -1) if sum(c // n for c in nodes) >= count
    )
    return next(fitting, 0)


def check_size(wanted: list[int], timeout: float | None) -> None:
    """Given a timeout, an autoscaler has that long to add nodes."""
    nodes = _nodes()
    if timeout is None and (sum(wanted) > sum(nodes) or max(wanted) > max(nodes)):
        raise ConfigError(_too_small(wanted, f"its nodes have {nodes}"))


def reserve(wanted: list[int], may_shrink: bool, timeout: float | None) -> tuple[Any, list[int]]:
    """A placement group that is ready, and the CPUs of its bundles."""
    count = len(wanted)
    while may_shrink and wanted[0] > 1:
        if (group := _try(wanted, _FREE_SECONDS)) is not None:
            return group, wanted
        wanted = [max(1, min(wanted[0] - 1, _free() // count))] * count
    seconds = timeout or _BUSY_SECONDS
    if (group := _try(wanted, seconds)) is None:
        state = f"after {seconds:g} s {_free()} are free, on nodes that have {_nodes()}"
        raise ConfigError(_too_small(wanted, state))
    return group, wanted


def release(group: Any) -> None:
    remove_placement_group(group)


def _try(cpus: list[int], seconds: float) -> Any:
    with contextlib.ExitStack() as on_failure:
        group = placement_group([{"CPU": each} for each in cpus], strategy="PACK")
        on_failure.callback(release, group)
        # `wait` does not see Ctrl-C, so it is given a second at a time.
        while not group.wait(1):
            if (seconds := seconds - 1) <= 0:
                return None
        on_failure.pop_all()
    return group


def _nodes() -> list[int]:
    return [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]


def _free() -> int:
    return int(ray.available_resources().get("CPU", 0))


def _too_small(wanted: list[int], state: str) -> str:
    return (
        f"The Ray cluster is too small: {len(wanted)} workers need {sum(wanted)} CPUs, and {state}."
        "\nLower num_processes, or add nodes. To wait for an autoscaler, give `timeout`."
    )
