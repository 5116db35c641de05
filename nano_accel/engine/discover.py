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
from nano_accel.system import object_graph, torch_private

# A longer container is data. A model in one is taken in when it is first used.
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


def objects(starts: Iterable[tuple[str, Any]]) -> list[Any]:
    """The modules, optimizers and loaders in the object graph of `starts`."""
    nodes = (node for _, node in object_graph.walk(starts, _may_hold_more))
    return [n for n in nodes if isinstance(n, (nn.Module, DataLoader)) or _steps_itself(n)]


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
    if isinstance(node, Optimizer):
        return any(map(_holds_an_optimizer, vars(node).values()))
    return not isinstance(node, (DataLoader, Dataset))


def _holds_an_optimizer(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(value, Optimizer)


def _steps_itself(node: Any) -> bool:
    """A wrapper that skips `Optimizer.__init__` runs no step hooks. Passes see those inside it."""
    return isinstance(node, Optimizer) and torch_private.runs_step_hooks(type(node).step)
