"""Schedules of values by step, and the steps at which masks are updated."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nano_accel.config.validator import Setting, spelled
from nano_accel.sparse.portable import Portable

_FORMULAS: dict[str, Callable[..., float]] = {
    "constant": lambda t, value: value,
    "linear": lambda t, init, slope: init + slope * t,
    "exp": lambda t, init, gamma, final=1.0: final + (init - final) * math.exp(min(gamma * t, 700)),
    "power": lambda t, init, beta: init * beta ** min(t, 700 / math.log(beta) if beta > 1 else t),
    "cosine": lambda t, init, half_period, minimum=0.0: (
        (init + minimum) / 2 + (init - minimum) / 2 * math.cos(math.pi * t / half_period)
    ),
    "cycling": lambda t, values: values[t % len(values)],
    "cubic": lambda t, init, final, steps: final + (init - final) * (1 - min(t / steps, 1)) ** 3,
}


def _arguments(kind: str) -> list[inspect.Parameter]:
    return list(inspect.signature(_FORMULAS[kind]).parameters.values())[1:]


_KEYS = ["type", *dict.fromkeys(each.name for kind in _FORMULAS for each in _arguments(kind))]


class Formula(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    def __call__(self, step: int) -> float:
        return min(max(_FORMULAS[self.kind](step, **self.arguments), 0.0), 1.0)


class Custom(NamedTuple):
    function: Portable
    kind: str = "function"

    def __call__(self, step: int) -> float:
        return Setting(self.function(step), f"the schedule's value at step {step}").number(0, 1)


Schedule = Formula | Custom


def constant(value: float) -> Formula:
    return Formula("constant", {"value": value})


def is_by_name(setting: Setting) -> bool:
    """Whether it maps name globs to schedules, and is not itself one."""
    value = setting.value
    return isinstance(value, Mapping) and bool(value) and not {*map(spelled, value)} & {*_KEYS}


def parse(setting: Setting) -> Schedule:
    if callable(setting.value):
        return Custom(Portable(setting.value))
    if not isinstance(setting.value, Mapping):
        return constant(setting.number(0, 1))
    kind = setting.fields(_KEYS, ["type"])["type"].choice("schedule type", list(_FORMULAS))
    needed = [each.name for each in _arguments(kind) if each.default is each.empty]
    fields = setting.fields(["type", *(each.name for each in _arguments(kind))], needed)
    return Formula(kind, {n: _argument(n, field) for n, field in fields.items() if n != "type"})


def _argument(name: str, setting: Setting) -> Any:
    if name == "values":
        if not (items := setting.items()):
            raise setting.refused("a list of one value or more")
        return [item.number(0, 1) for item in items]
    if name in ("steps", "half_period"):
        return setting.number(1)
    if name in ("slope", "gamma"):
        return setting.number()
    return setting.number(0) if name == "beta" else setting.number(0, 1)


def update_steps(setting: Setting) -> Sequence[int]:
    fields = setting.fields(["freq", "start", "stop", "steps"])
    if "steps" in fields:
        if len(fields) > 1:
            raise setting.error("'steps' lists every update.\nLeave out freq, start and stop.")
        return sorted({item.integer(0) for item in fields["steps"].items()})
    start = fields["start"].integer(0) if "start" in fields else 0
    stop = fields["stop"].integer(start + 1) if "stop" in fields else 2**62
    return range(start, stop, fields["freq"].integer(1) if "freq" in fields else 1)
