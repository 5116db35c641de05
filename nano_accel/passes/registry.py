"""Which passes a call has, and in what order."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from typing import Any, TypeVar

from nano_accel.config.flags import Config
from nano_accel.config.validator import unknown
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError
from nano_accel.passes.built_in import BUILT_IN
from nano_accel.passes.interface import Pass

P = TypeVar("P", bound=Pass | type[Pass])

_registered: dict[str, Pass | type[Pass]] = {}


def register_pass(new: P) -> P:
    """Lets `accelerate(passes=[...])` take a pass by its name. A later one replaces an earlier.

    >>> @register_pass
    ... class Frozen(Pass):
    ...     name = "frozen"
    """
    _registered[_name_of(new)] = new
    return new


def checked(config: Config) -> Config:
    """`config` with an object for each added pass. What can't work is refused here."""
    config = dataclasses.replace(config, passes=tuple(map(_instance, config.passes)))
    passes = in_order(config)
    names = [each.name for each in passes]
    for name in config.disable:
        if name not in names:
            raise ConfigError("disable: " + unknown("pass", name, names))
    wanted = [p for p in passes if p.is_requested(config) and p.name not in config.disable]
    for first, second in itertools.combinations(wanted, 2):
        if _conflict(first, second):
            raise ConfigError(
                f"The passes {first.name!r} and {second.name!r} conflict.\nLeave one of them out."
            )
    for each in wanted:
        each.check(config)
    return config


def in_order(config: Config) -> list[Pass]:
    """The built-in passes and then the added ones, each as early as its `after` allows."""
    waiting: dict[str, Pass] = {}
    for each in (*BUILT_IN, *config.passes):
        if waiting.setdefault(each.name, each) is not each:
            raise ConfigError(f"Two passes are named {each.name!r}.\nRename one, or leave it out.")
    ordered = []
    while waiting:
        ready = (p for p in waiting.values() if waiting.keys().isdisjoint(_names(p.after)))
        if (first := next(ready, None)) is None:
            raise ConfigError(
                f"The passes {', '.join(map(repr, waiting))} wait for each other in a cycle.\n"
                "Take a name out of one's `after`."
            )
        ordered.append(waiting.pop(first.name))
    return ordered


def skip_reason(candidate: Pass, job: Job) -> str | None:
    """A pass that nobody asked for gives way to one that it conflicts with."""
    config = job.config
    if candidate.name in config.disable:
        return "disabled"
    for other in () if candidate.is_requested(config) else (*BUILT_IN, *config.passes):
        wanted = other.is_requested(config) and other.name not in config.disable
        if wanted and _conflict(candidate, other) and other.skip_reason(job) is None:
            return f"it conflicts with {other.name}"
    return candidate.skip_reason(job)


def _conflict(first: Pass, second: Pass) -> bool:
    return first.name in _names(second.conflicts) or second.name in _names(first.conflicts)


def _names(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _name_of(given: Any) -> str:
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Pass):
        raise ConfigError(
            f"{given!r:.80} is not a pass.\nSubclass nano_accel.passes.Pass, or give the name of "
            "a registered one."
        )
    name = getattr(given, "name", None)
    if not name or not isinstance(name, str) or inspect.isabstract(kind):
        raise ConfigError(f"{kind.__name__} is incomplete.\nGive it a `name` and an `apply`.")
    if any(name == each.name for each in BUILT_IN):
        raise ConfigError(f"{name!r} is the name of a built-in pass.\nGive yours another name.")
    if inspect.isgeneratorfunction(kind.apply):
        raise ConfigError(
            f"{kind.__name__}.apply is a generator.\nPut @contextlib.contextmanager on it."
        )
    return name


def _instance(given: Any) -> Pass:
    if isinstance(given, str):
        if any(given == each.name for each in BUILT_IN):
            raise ConfigError(
                f"passes: {given!r} is built in, so every call has it.\n"
                "Leave it out here, and set its flag if it has one."
            )
        if given not in _registered:
            known = unknown("registered pass", given, list(_registered) or ["none yet"])
            raise ConfigError(f"passes: {known} Add one with register_pass.")
        given = _registered[given]
    _name_of(given)
    try:
        return given() if isinstance(given, type) else given
    except TypeError as error:
        raise ConfigError(f"passes: {error}.\nGive an object of that class.") from error
