"""Times the implementations of one thing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import pytree, torch_private

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 15
# For whole models, and for operators, of which a first step may have dozens to time.
_ENOUGH_SECONDS, _ENOUGH_FOR_AN_OPERATOR = 0.15, 0.01
# A close race, and the lag at which one drops out.
_MARGIN, _HOPELESS = 1.01, 1.6
_SWEEP_BYTES = 24 << 20


def fastest(
    implementations: Mapping[str, Callable[[], object]],
    margin: float = _MARGIN,
    favoured: Collection[str] = (),
) -> str:
    """Those that are `favoured`, or else the first, win unless another is faster by the margin."""
    # In training, other layers have had the caches in between. So they do here.
    sweep = torch.zeros(_SWEEP_BYTES // 4, dtype=torch.float32, device="cpu")
    first_of_equals = favoured or [*implementations][:1]

    def leader(best: dict[str, float]) -> str:
        return min(best, key=lambda name: best[name] / (margin if name in first_of_equals else 1))

    def is_clear(best: dict[str, float]) -> bool:
        """A second round is only for an upset, or for a race among the favoured."""
        return [name for name in best if name in favoured] == [leader(best)]

    def around() -> contextlib.nullcontext[Tensor]:
        return contextlib.nullcontext(sweep.add_(1))

    return leader(times(implementations, around, _ENOUGH_FOR_AN_OPERATOR, is_clear))


def times(
    implementations: Mapping[str, Callable[[], object]],
    around: Callable[[], Any] = contextlib.nullcontext,
    enough_seconds: float = _ENOUGH_SECONDS,
    is_clear: Callable[[dict[str, float]], bool] = lambda _: False,
) -> dict[str, float]:
    """Each one's best wall time in seconds, over interleaved rounds. The first only warms up."""
    best = dict.fromkeys(implementations, float("inf"))
    running, spent = list(implementations), 0.0
    for repeat in range(_MOST_ROUNDS + 1):
        for name in running:
            with around():
                started = time.perf_counter()
                implementations[name]()
                seconds = time.perf_counter() - started
            best[name], spent = min(best[name], seconds), spent + seconds * (repeat > 0)
        if repeat:
            if is_clear(best):
                break
            running = [name for name in running if best[name] <= _HOPELESS * min(best.values())]
        if len(running) < min(2, len(implementations)) or (
            repeat >= _FEWEST_ROUNDS and spent > enough_seconds
        ):
            break
    return best


def step_of(implementation: Callable[..., Any], operands: Sequence[Any]) -> Callable[[], None]:
    """Runs it, and any backward that it would have, on aliases that no graph or hook knows."""
    own = pytree.map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), operands)
    leaves = [x for x in pytree.tensors(own) if x.requires_grad]

    def step() -> None:
        # In training, each step casts the weights anew.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            differentiate(pytree.tensors(implementation(*own)), leaves)
        finally:
            torch.set_autocast_cache_enabled(cached)

    return step


def differentiate(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], retain_graph: bool = False
) -> None:
    """A backward pass that no pass sees, and that leaves no gradient."""
    roots = tuple(output for output in outputs if output.requires_grad)
    if roots and leaves:
        with torch.autocast("cpu", enabled=False):
            torch_private.gradients(
                roots, tuple(map(torch.ones_like, roots)), tuple(leaves), retain_graph
            )
