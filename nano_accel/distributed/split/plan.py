"""What a check has learnt about one kind of model call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from nano_accel.distributed.split.rng_calls import RngCall
from nano_accel.distributed.split.rows import Layout
from nano_accel.system import usercode

# The lines of code, the torch function, and whether it is given rows.
Site = tuple[int, Any, bool]

PER_SAMPLE = "Compute that outside the model's call, where every worker has the whole batch."


class Refusal(BaseException):
    """This call can't be shared exactly. It passes through the model's own `except Exception`."""

    def __init__(self, why: str, fix: str = PER_SAMPLE) -> None:
        line = usercode.current_line()
        super().__init__(f"{why}{f' ({line})' if line else ''}.\n{fix}")


class Step(NamedTuple):
    """How a torch function runs on a worker's rows."""

    gives_rows: bool
    spans_batch: bool = False
    rng: tuple[RngCall, ...] = ()


class Output(NamedTuple):
    layout: Layout
    order: tuple[int, ...]


@dataclasses.dataclass
class Plan:
    # For each input tensor, the dimension to slice.
    dims: tuple[int | None, ...]
    # The steps at a site, which repeat in this order.
    steps: dict[Site, tuple[Step, ...]] = dataclasses.field(default_factory=dict)
    # How to gather the outputs, for each way in which the call has been seen to end.
    endings: dict[Any, tuple[Output | None, ...]] = dataclasses.field(default_factory=dict)
    latest_ending: tuple[Output | None, ...] = ()
    batches: set[int] = dataclasses.field(default_factory=set)
    # What the call changes, to undo it if it has to be abandoned.
    changes: list[Any] = dataclasses.field(default_factory=list)
    writes: list[Any] = dataclasses.field(default_factory=list)
    other_generators: bool = False


def shortest_cycle(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The shortest start of `steps` that gives all of it when repeated."""
    lengths = (n for n in range(1, len(steps) + 1) if len(steps) % n == 0)
    return next(tuple(steps[:n]) for n in lengths if steps[n:] == steps[:-n])
