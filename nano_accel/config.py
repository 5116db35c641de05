"""Turns the decorator's flags into one frozen, checked `Config`."""

from __future__ import annotations

import dataclasses
import difflib
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypedDict

import torch

from nano_accel.errors import ConfigError

MAX_PROCESSES = 256

_PRECISIONS = {
    torch.float64: ("64", "fp64", "float64", "double", "64-true"),
    torch.float32: ("32", "fp32", "float32", "float", "32-true"),
    torch.float16: ("16", "fp16", "float16", "half", "16-mixed"),
    torch.bfloat16: ("bf16", "bfloat16", "bf16-mixed"),
}

_CHOICES: dict[str, tuple[Any, ...]] = {
    "channels_last": ("auto", True, False),
    "split_batches": (None, True, False),
    "auto_lr": (None, True, False),
    "sync_batchnorm": (True, False),
    "exact_random": (True, False),
    "distributed_backend": ("subprocess", "spawn"),
    "process_group_backend": (None, "gloo"),
}


class Flags(TypedDict, total=False):
    """The keywords of `accelerate`, as a user may spell them. docs/flags.md explains each."""

    num_processes: int | None
    precision: int | str | torch.dtype | None
    channels_last: bool | Literal["auto"]
    split_batches: bool | None
    auto_lr: bool | None
    sync_batchnorm: bool
    exact_random: bool
    distributed_backend: Literal["subprocess", "spawn"]
    process_group_backend: Literal["gloo"] | None
    cpu_for_each_process: Sequence[Iterable[int]] | None
    disable: str | Iterable[str]


@dataclasses.dataclass(frozen=True)
class Config:
    """The flags, each in its one canonical form."""

    num_processes: int = 1
    precision: torch.dtype | None = None
    channels_last: bool | Literal["auto"] = "auto"
    split_batches: bool | None = None
    auto_lr: bool | None = None
    sync_batchnorm: bool = True
    exact_random: bool = True
    distributed_backend: str = "subprocess"
    process_group_backend: str | None = None
    cpu_for_each_process: tuple[tuple[int, ...], ...] | None = None
    disable: tuple[str, ...] = ()

    @property
    def whole_batches(self) -> bool:
        return self.auto_lr is True or self.split_batches is False

    @property
    def scales_lr(self) -> bool:
        return self.whole_batches and self.auto_lr is not False


def parse(flags: Flags, pass_names: Sequence[str]) -> Config:
    """Checks `flags`. A bad one raises a `ConfigError` that lists the allowed values."""
    given: dict[str, Any] = dict(flags)
    known = [field.name for field in dataclasses.fields(Config)]
    for name in given:
        if name not in known:
            raise ConfigError(_unknown("flag", name, known))
    for name, choices in _CHOICES.items():
        if name in given:
            given[name] = _choice(name, given[name], choices)
    if given.get("split_batches") and given.get("auto_lr"):
        raise ConfigError(
            "auto_lr=True scales the learning rate for a larger batch, but split_batches=True "
            "keeps the batch as it is.\nLeave one of them out."
        )
    cores = given["cpu_for_each_process"] = _cores(given.get("cpu_for_each_process"))
    given["num_processes"] = _count(given.get("num_processes"), cores)
    given["precision"] = _precision(given.get("precision"))
    given["disable"] = _disabled(given.get("disable", ()), pass_names)
    return Config(**given)


def _unknown(kind: str, name: object, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"There is no {kind} {name!r}.{hint}\nAllowed: {', '.join(known)}."


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    spelled = value.lower() if isinstance(value, str) else value
    if any(type(spelled) is type(choice) and spelled == choice for choice in choices):
        return spelled
    raise ConfigError(f"{name} is {value!r}.\nAllowed: {', '.join(map(repr, choices))}.")


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError("a bool is not a number here")
    return operator.index(value)


def _count(value: Any, cores: tuple[tuple[int, ...], ...] | None) -> int:
    try:
        count = 1 if value is None else _integer(value)
    except TypeError:
        count = 0
    if not 1 <= count <= MAX_PROCESSES:
        raise ConfigError(
            f"num_processes is {value!r}.\n"
            f"Allowed: None, or a whole number from 1 to {MAX_PROCESSES}."
        )
    if cores is not None and len(cores) != count:
        raise ConfigError(
            f"cpu_for_each_process has {len(cores)} lists, but num_processes is {count}.\n"
            "Give one list for each process, or leave it out to share the cores evenly."
        )
    return count


def _cores(value: Any) -> tuple[tuple[int, ...], ...] | None:
    if value is None:
        return None
    try:
        lists = tuple(tuple(sorted({_integer(core) for core in cores})) for cores in value)
    except TypeError:
        lists = ()
    if not lists or not all(cores and cores[0] >= 0 for cores in lists):
        raise ConfigError(
            f"cpu_for_each_process is {value!r}.\n"
            "Allowed: None, or a list of core numbers for each process, such as [[0, 1], [2, 3]]."
        )
    return lists


def _precision(value: Any) -> torch.dtype | None:
    if value is None:
        return None
    spelled = str(value).strip().lower().removeprefix("torch.")
    for dtype, spellings in _PRECISIONS.items():
        if spelled in spellings:
            return dtype
    raise ConfigError(
        f"precision is {value!r}.\nAllowed: None, 64, 32, 16, 'bf16', or the same spelled as "
        "'fp32', 'bf16-mixed' or torch.bfloat16."
    )


def _disabled(value: Any, pass_names: Sequence[str]) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    names = tuple(value) if several else (value,)
    for name in names:
        if name not in pass_names:
            raise ConfigError("disable: " + _unknown("pass", name, pass_names))
    return names
