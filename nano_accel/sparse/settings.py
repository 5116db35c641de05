"""One algorithm's settings, checked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from nano_accel.config.validator import Setting
from nano_accel.sparse import patterns, schedules
from nano_accel.sparse.patterns import Neuron, NOfM, Pattern, Unstructured
from nano_accel.sparse.portable import Portable
from nano_accel.sparse.schedules import Schedule

COMMON = ("sparsity", "schedule", "param_filter", "init_method", "distribution", "pattern", "seed")
BALANCE = ("balance_out_groups", "balance_in_groups")
KEYS = ("algorithm", *COMMON, "update", "drop_fraction", *BALANCE)


@dataclasses.dataclass(frozen=True)
class Settings:
    # By name glob. None stands for the sparsity of the first mask.
    schedules: tuple[tuple[str, Schedule | None], ...]
    # None is the default filter.
    filters: tuple[str | Portable, ...] | None
    updates: Sequence[int]
    init_method: str | Portable
    drop_fraction: Schedule
    distribution: str
    pattern: Pattern
    seed: int | None


def parse(given: Setting, name: str, allowed: Sequence[str]) -> Settings:
    fields = given.fields(KEYS)
    for key, field in fields.items():
        if key not in ("algorithm", *allowed):
            raise field.error(f"{name} has no use for it.\nLeave it out, or set `algorithm`.")

    def get(key: str, default: object) -> Setting:
        return fields.get(key, Setting(default, given.source))

    pattern = patterns.parse(get("pattern", "unstructured"))
    if balanced := next((fields[key] for key in BALANCE if key in fields), None):
        if pattern != Unstructured():
            raise balanced.error("it spreads single weights.\nLeave it or `pattern` out.")
        pattern = Unstructured(*(get(key, 1).integer(1) for key in BALANCE))
    kind = get("distribution", "uniform").choice("distribution", ["uniform", "erk", "global"])
    if kind != "uniform" and isinstance(pattern, NOfM):
        raise fields["distribution"].error("N:M is the same in every layer.\nLeave it out.")
    init_method = _init_method(get("init_method", "topk" if kind == "global" else "random"))
    if init_method == "checkerboard" and isinstance(pattern, Neuron):
        raise fields["init_method"].error("it can't prune whole neurons.\nChoose another.")

    if "sparsity" in fields and "schedule" in fields:
        raise given.error("'sparsity' and 'schedule' are two names for one key.\nKeep one.")
    by_glob: tuple[tuple[str, Schedule | None], ...]
    if amount := fields.get("sparsity", fields.get("schedule")):
        entries = amount.entries() if schedules.is_by_name(amount) else {"*": amount}
        by_glob = tuple(
            (str(glob), _sparsity(entry, pattern, "update" in allowed))
            for glob, entry in entries.items()
        )
    elif isinstance(pattern, NOfM):
        by_glob = (("*", schedules.constant(1 - pattern.n / pattern.m)),)
    elif init_method == "from_zeros":
        by_glob = (("*", None),)
    else:
        raise given.error(
            "'sparsity' is missing.\nGive the fraction of weights to prune, such as 0.9."
        )
    return Settings(
        by_glob,
        _filters(fields["param_filter"]) if "param_filter" in fields else None,
        schedules.update_steps(get("update", {})) if "update" in allowed else (0,),
        init_method,
        schedules.parse(get("drop_fraction", 0.3)),
        kind,
        pattern,
        fields["seed"].integer() if "seed" in fields else None,
    )


def _sparsity(setting: Setting, pattern: Pattern, may_change: bool) -> Schedule:
    schedule = schedules.parse(setting)
    if schedule.kind != "constant":
        if not may_change:
            raise setting.error("static masks follow no schedule.\nSet `algorithm` to gmp.")
    elif schedule(0) == 1:
        raise setting.error("a sparsity of 1 would prune every weight.\nGive less, such as 0.9.")
    elif isinstance(pattern, NOfM):
        implied = 1 - pattern.n / pattern.m
        if not math.isclose(schedule(0), implied, abs_tol=0.01):
            raise setting.error(f"the pattern's sparsity is {implied:.3g}.\nLeave this key out.")
    return schedule


def _init_method(setting: Setting) -> str | Portable:
    if callable(setting.value):
        return Portable(setting.value)
    return setting.choice("init_method", ["random", "topk", "from_zeros", "checkerboard"])


def _filters(setting: Setting) -> tuple[str | Portable, ...]:
    items = setting.items() if isinstance(setting.value, (list, tuple, set)) else [setting]
    for item in items:
        if not (isinstance(item.value, str) or callable(item.value)):
            raise item.refused('a glob such as "*.weight", a function (name, parameter), or a list')
    return tuple(Portable(i.value) if callable(i.value) else i.value for i in items)
