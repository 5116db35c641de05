"""The public collectives of an accelerated function. All of them work with one process too."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.ddp.whole_batches import WholeBatches
from nano_accel.engine import execute
from nano_accel.errors import ConfigError

T = TypeVar("T")

_OPERATIONS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "mean": (operator.add, torch.add),
    "sum": (operator.add, torch.add),
    "min": (min, torch.minimum),
    "max": (max, torch.maximum),
}


def rank() -> int:
    """This worker's number, from 0."""
    running = execute.current()
    return running.job.rank if running else 0


def world_size() -> int:
    """How many workers run the function. In split mode that is 1, except under a launcher."""
    running = execute.current()
    return running.job.world_size if running else 1


def is_main() -> bool:
    """True on worker 0 alone: `if is_main(): write_results()`."""
    return rank() == 0


def barrier() -> None:
    """Waits until every worker is here."""
    if group := _group():
        group.barrier("barrier()")


def all_gather(value: T) -> list[T]:
    """Every worker's value, by rank: `predictions = sum(all_gather(own_predictions), [])`."""
    return _gather(value, "all_gather()")


def all_reduce(value: Any, op: Literal["mean", "sum", "min", "max"] = "mean") -> Any:
    """A new number or tensor, combined over the workers: `correct = all_reduce(correct, "sum")`.

    It is for whole-batch mode. In split mode the function already has the totals.
    """
    if op not in _OPERATIONS:
        raise ConfigError(f"op is {op!r}.\nAllowed: {', '.join(map(repr, _OPERATIONS))}.")
    is_tensor = isinstance(value, Tensor)
    if not is_tensor and not hasattr(value, "__float__"):
        raise ConfigError(
            f"all_reduce takes a number or a tensor, not a {type(value).__name__}.\n"
            "Reduce each item by itself, or use all_gather."
        )
    values = _gather(value.detach().clone() if is_tensor else value, f"all_reduce(op={op!r})")
    total = functools.reduce(_OPERATIONS[op][is_tensor], values)
    return total / len(values) if op == "mean" else total


def local() -> contextlib.AbstractContextManager[None]:
    """Inside, this worker acts alone: model calls run whole and there are no collectives.

    >>> if is_main():
    ...     with local():
    ...         evaluate(model)
    """
    group = _group()
    return group.local() if group else contextlib.nullcontext()


def no_sync() -> contextlib.AbstractContextManager[None]:
    """Defers the all-reduce while gradients accumulate. It never changes a result.

    >>> with no_sync():
    ...     loss.backward()
    """
    running = execute.current()
    mode = running.data_parallel if running else None
    return (
        mode.gradients.deferring() if isinstance(mode, WholeBatches) else contextlib.nullcontext()
    )


def _group() -> Group | None:
    running = execute.current()
    group = running.job.group if running else None
    return None if group is None or group.alone else group


def _gather(value: T, purpose: str) -> list[T]:
    group = _group()
    if group is None:
        return [value]
    sent = value.detach() if isinstance(value, Tensor) else value
    values = group.all_gather_object(sent, purpose)
    # A worker that has joined, having no batch at an uneven end, does not count.
    running = execute.current()
    assert running is not None
    return values[: running.job.join.active(group)]
