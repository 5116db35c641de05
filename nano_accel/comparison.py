"""`compare`: how much faster a loop is, and whether its result is the same."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from nano_accel import api
from nano_accel.config.flags import Flags
from nano_accel.config.validator import Setting
from nano_accel.engine import discover
from nano_accel.engine.step_limit import StepLimit
from nano_accel.report import Report
from nano_accel.system import interrupts, object_graph, pytree, torch_private, usercode
from nano_accel.system.rollback import Rollback
from nano_accel.system.snapshot import Names

# The first round pays for tuning, and for starting workers.
_ROUNDS = 2
# So many values of two tensors tell whether they are the same weight.
_SAMPLE = 512


@dataclasses.dataclass
class Comparison:
    """Times are the seconds of a step, or of the whole call if it makes fewer than two steps."""

    steps: int
    plain_seconds: float
    seconds: float
    # The largest difference, in the weights after those steps and in what the function returned.
    # NaN if it has neither weights that learn nor numbers to return.
    difference: float
    # That of the first step's gradients, as a share of the largest. None if there was no step.
    gradient_difference: float | None
    report: Report = dataclasses.field(repr=False)

    @property
    def ratio(self) -> float:
        return self.plain_seconds / self.seconds

    def __str__(self) -> str:
        times = f"{_duration(self.seconds)}, against plain's {_duration(self.plain_seconds)}"
        speed = f"{self.ratio:.2f} times as fast: a {'step' if self.steps > 1 else 'call'} takes"
        difference = f"largest difference: {self.difference:.1e}"
        if math.isnan(self.difference):
            difference = "nothing was compared: no weight learned, and no number was returned"
        elif self.gradient_difference is not None:
            difference += f" after {self.steps} steps, and {self.gradient_difference:.1e} of "
            difference += "the largest gradient in the first"
        return f"{speed} {times}\n{difference}"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def compare(
    function: Callable[..., Any], /, *args: Any, steps: int = 10, **flags: Unpack[Flags]
) -> Comparison:
    """Runs the first steps of `function(*args)` plain and accelerated, and prints how they compare.

    >>> nano_accel.compare(train, model, optimizer, loader, precision="auto")

    Your objects and the random generators are as they were afterwards. Whatever else the function
    does, such as printing or writing files, does happen, four times.
    """
    steps = Setting(steps, "", "steps", strict=True).integer(1)
    function, own_flags = api.undecorated(function)
    plain = functools.partial(_first_steps, function, steps)
    fast = api.accelerate(plain, **(own_flags | flags))
    restore = _saved(function, args)
    runs: list[_Run] = []
    for each in (plain, fast) * _ROUNDS:
        try:
            runs.append(each(*args))
        finally:
            interrupts.held(restore)
    theirs, ours = runs[-2:]
    largest = _distance(theirs.gradients, map(torch.zeros_like, theirs.gradients))
    results = (
        [*theirs.weights, *theirs.returned],
        [*_paired(ours.weights, theirs.weights), *ours.returned],
    )
    gradients = theirs.gradients, _paired(ours.gradients, theirs.gradients)
    comparison = Comparison(
        ours.steps,
        min(run.seconds for run in runs[::2]),
        min(run.seconds for run in runs[1::2]),
        _distance(*results) if any(results) else math.nan,
        _distance(*gradients) / (largest or 1) if ours.steps else None,
        fast.report,
    )
    print(comparison)
    return comparison


class _Run(NamedTuple):
    steps: int
    seconds: float
    gradients: list[Tensor]
    weights: list[Tensor]
    returned: list[Tensor]


def _first_steps(function: Callable[..., Any], steps: int, *args: Any) -> _Run:
    limit, returned, started = StepLimit(steps), None, time.perf_counter()
    with limit.in_force():
        returned = function(*args)
    seconds, clock = time.perf_counter() - started, limit.clock
    if len(clock) > 1:
        seconds = (clock[-1] - clock[0]) / (len(clock) - 1)
    weights = [*limit.weights.values()] or _weights_of(function, args)
    copies = ([*map(_copy, each)] for each in (weights, _numbers(returned)))
    return _Run(len(clock), seconds, limit.gradients, *copies)


def _weights_of(function: Callable[..., Any], args: Any) -> list[Tensor]:
    """For a loop that updates them without `backward`."""
    objects = discover.objects(discover.roots(function, args, {}))
    return [p for each in objects if isinstance(each, nn.Module) for p in each.parameters()]


def _paired(tensors: list[Tensor], models: list[Tensor]) -> list[Tensor]:
    """Each in the place of the model that it is nearest to. Two runs may meet them in any order."""

    def sample(tensor: Tensor) -> Tensor:
        return tensor.flatten()[:: -(-tensor.numel() // _SAMPLE) or 1].to(torch.complex128)

    left, found = dict(enumerate(map(sample, tensors))), []
    for model in models:
        wanted, alike = sample(model), [n for n in left if tensors[n].shape == model.shape]
        if not alike:
            return tensors
        nearest = min(alike, key=lambda n: (left[n] - wanted).abs().nansum().item())
        found.append(tensors[nearest])
        del left[nearest]
    return found + [tensors[n] for n in left]


def _numbers(returned: Any) -> list[Tensor]:
    found: list[Any] = []
    for leaf in pytree.leaves(returned):
        found += leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
    kept = (x for x in found if isinstance(x, (Tensor, int, float)) or _is_numeric_array(x))
    return [
        torch.as_tensor(x, dtype=torch.float64) if type(x) is float else torch.as_tensor(x)
        for x in kept
    ]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().clone()


def _distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    """Infinite if they differ in shape, or in where they are finite."""
    first, second, largest = [*first], [*second], 0.0
    if [each.shape for each in first] != [each.shape for each in second]:
        return math.inf
    for a, b in zip(first, second, strict=True):
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if differs.any():
            gaps = (a[differs] + 0.0) - (b[differs] + 0.0)
            largest = max(largest, gaps.abs().nan_to_num(math.inf, math.inf).max().item())
    return largest


def _saved(function: Callable[..., Any], args: Any) -> Callable[[], None]:
    """Copies all that the call can reach, through its globals and closure too, to put it back.

    A dataset's own tensors and arrays are left out, since they may be most of the memory.
    """
    roots = discover.roots(function, args, {})
    nodes = [node for _, node in object_graph.walk(roots, lambda _: True)]
    for each in [node for node in nodes if isinstance(node, types.FunctionType)]:
        nodes += (Names(*named) for named in usercode.named_globals(each))
    outside = object_graph.walk(roots, lambda node: not isinstance(node, Dataset))
    memory = [node for _, node in outside if isinstance(node, Tensor) or _is_numeric_array(node)]
    grads = [x.grad for x in memory if isinstance(x, Tensor) and x.is_leaf and x.grad is not None]
    owners = [node for node in nodes if isinstance(node, (nn.Module, Optimizer))]
    notes = [api.notes_on(owner) for owner in owners]
    rollback = Rollback([*nodes, *grads, *notes], filter(_has_values, (*memory, *grads)))
    hooks = [
        (x, [*map(dict, torch_private.tensor_hooks(x))]) for x in memory if isinstance(x, Tensor)
    ]

    def restore() -> None:
        for tensor, tables in hooks:  # autograd goes on using a table that is taken off a tensor
            for table, old in zip(torch_private.tensor_hooks(tensor), tables, strict=True):
                table.clear()
                table.update(old)
        rollback.restore()

    return restore


def _has_values(memory: Any) -> bool:
    if not isinstance(memory, Tensor):
        return memory.flags.writeable
    return memory.layout is torch.strided and memory.is_cpu and not nn.parameter.is_lazy(memory)


def _is_numeric_array(node: Any) -> bool:
    return type(node).__name__ == "ndarray" and node.dtype.kind in "biuf"
