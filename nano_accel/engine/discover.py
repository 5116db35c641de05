"""Finds the modules, optimizers and loaders in a call's object graph."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from nano_accel.engine.job import Job
from nano_accel.system import object_graph

# A longer container is data. A model that is missed in one runs as it would in the plain call.
_LONGEST_CONTAINER = 1000


def roots(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, Any]]:
    """The call's arguments by name, and the function, which leads to its globals."""
    try:
        named = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # the call itself will say what is wrong
        named = {**{str(place): value for place, value in enumerate(args)}, **kwargs}
    return [*((f"argument {name!r}", v) for name, v in named.items()), ("the function", function)]


def extend(job: Job, starts: Iterable[tuple[str, Any]]) -> None:
    """Adds to `job` what the object graph of `starts` holds. Of modules it keeps the outermost."""
    modules = list(job.modules)
    for _, node in object_graph.walk(starts, _may_hold_more):
        for kind, known in (
            (nn.Module, modules),
            (Optimizer, job.optimizers),
            (DataLoader, job.loaders),
        ):
            if isinstance(node, kind) and not any(node is other for other in known):
                known.append(node)  # type: ignore[arg-type]
    inner = {id(m) for module in modules for m in module.modules() if m is not module}
    job.modules = [m for m in modules if id(m) not in inner and any(True for _ in m.parameters())]


def other_device(job: Job, starts: Iterable[tuple[str, Any]]) -> str | None:
    """Names a weight, or a tensor among the arguments, that is not on the CPU."""
    weights = (("a weight", parameter) for parameter in job.parameters())
    for name, value in (*weights, *starts):
        if isinstance(value, Tensor) and not value.is_cpu:
            return f"{name} is on {value.device}"
    return None


def _may_hold_more(node: Any) -> bool:
    if isinstance(node, (list, tuple, dict, set, frozenset, collections.deque)):
        return len(node) <= _LONGEST_CONTAINER
    if isinstance(node, nn.Module):  # one that trains itself may keep its optimizer and loader
        return any(isinstance(value, (Optimizer, DataLoader)) for value in vars(node).values())
    return not isinstance(node, (Optimizer, DataLoader, Dataset))
