"""Turns the decorator's flags into one frozen, checked `Config`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, TypedDict

import torch

from nano_accel.config.validator import Setting, unknown
from nano_accel.errors import ConfigError

MAX_PROCESSES = 256
_LAUNCHER_VARIABLES = {"WORLD_SIZE", "PET_NNODES", "JOB_COMPLETION_INDEX"}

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
    "use_ipex": (False, True),
    "compile": (False, True),
    "distributed_backend": ("subprocess", "spawn", "ray", "k8s"),
    "process_group_backend": (None, "gloo", "ccl"),
}


class Named(Protocol):
    """A `Pass`, which is defined on top of the flags."""

    @property
    def name(self) -> str: ...


class Flags(TypedDict, total=False):
    """The keywords of `accelerate`, as a user may spell them. docs/flags.md explains each."""

    num_processes: int | Literal["auto"] | None
    precision: int | str | torch.dtype | None
    channels_last: bool | Literal["auto"]
    use_ipex: bool
    sparsity: Any
    split_batches: bool | None
    auto_lr: bool | None
    sync_batchnorm: bool
    exact_random: bool
    distributed_backend: Literal["subprocess", "spawn", "ray", "k8s"]
    process_group_backend: Literal["gloo", "ccl"] | None
    cpu_for_each_process: Sequence[Iterable[int]] | None
    shard_embeddings: bool | str | Iterable[str]
    compile: bool
    passes: str | Named | Iterable[str | Named]
    disable: str | Iterable[str]
    timeout: float | None


@dataclasses.dataclass(frozen=True)
class Config:
    """The flags, each in its one canonical form."""

    # Until a call resolves it, this is 1 where the flag was None or "auto".
    num_processes: int = 1
    counted_by: Literal["user", "launcher", "measuring"] = "launcher"
    precision: torch.dtype | Literal["auto", "int16"] | None = None
    channels_last: bool | Literal["auto"] = "auto"
    use_ipex: bool = False
    sparsity: Any = None
    split_batches: bool | None = None
    auto_lr: bool | None = None
    sync_batchnorm: bool = True
    exact_random: bool = True
    distributed_backend: str = "subprocess"
    process_group_backend: str | None = None
    cpu_for_each_process: tuple[tuple[int, ...], ...] | None = None
    shard_embeddings: bool | tuple[str, ...] = False
    compile: bool = False
    passes: tuple[Any, ...] = ()
    disable: tuple[str, ...] = ()
    timeout: float | None = None

    @property
    def whole_batches(self) -> bool:
        return self.auto_lr is True or self.split_batches is False

    @property
    def scales_lr(self) -> bool:
        return self.whole_batches and self.auto_lr is not False

    def for_a_share(self) -> Config:
        """The flags under which a worker computes its rows. A stage has its own dtypes."""
        # These act on the user's own objects.
        others = "loss_scale", "fused", "gradients", "loader", "timing"
        others += ("precision",) * isinstance(self.precision, torch.dtype)  # type: ignore[assignment]
        added = [each.name for each in self.passes]
        return Config(
            precision=self.precision,
            channels_last=self.channels_last,
            use_ipex=self.use_ipex,
            compile=self.compile,
            disable=(*others, *(name for name in self.disable if name not in added)),
        )


def parse(flags: Flags) -> Config:
    """Checks `flags`. A bad one raises a `ConfigError` that lists the allowed values."""
    given: dict[str, Any] = dict(flags)

    def flag(name: str, default: Any = None) -> Setting:
        return Setting(given.get(name, default), "", name, strict=True)

    known = list(Flags.__annotations__)
    for name in given:
        if name not in known:
            raise ConfigError(unknown("flag", name, known))
    for name, choices in _CHOICES.items():
        if name in given:
            given[name] = flag(name).literal(choices)
    if given.get("split_batches") and given.get("auto_lr"):
        raise ConfigError(
            "auto_lr=True scales the learning rate for a larger batch, but split_batches=True "
            "keeps the batch as it is.\nLeave one of them out."
        )
    cores = given["cpu_for_each_process"] = _cores(flag("cpu_for_each_process"))
    given["num_processes"], given["counted_by"] = _count(flag("num_processes"), cores)
    given["precision"] = _precision(flag("precision"))
    given["shard_embeddings"] = _tables(flag("shard_embeddings", False))
    given["timeout"] = _seconds(flag("timeout"))
    for name in ("passes", "disable"):
        given[name] = _several(given.get(name, ()))
    config = Config(**given)
    if config.counted_by == "measuring" and config.whole_batches:
        raise ConfigError(
            "With whole batches the result depends on the process count, so it can't be "
            '"auto".\nGive num_processes a number, or leave out auto_lr and split_batches.'
        )
    return config


def _count(flag: Setting, cores: tuple[tuple[int, ...], ...] | None) -> tuple[int, str]:
    if isinstance(flag.value, str) and flag.value.lower() == "auto":
        return (1, "measuring") if cores is None else (len(cores), "user")
    if flag.value is None:
        if not _LAUNCHER_VARIABLES & os.environ.keys():
            check_cores(1, cores)
        return 1, "launcher"
    with flag.allowing(f"None, 'auto', or a whole number from 1 to {MAX_PROCESSES}"):
        count = flag.integer(1, MAX_PROCESSES)
    check_cores(count, cores)
    return count, "user"


def check_cores(count: int, cores: tuple[tuple[int, ...], ...] | None) -> None:
    if cores is not None and len(cores) != count:
        raise ConfigError(
            f"cpu_for_each_process has {len(cores)} lists, but num_processes is {count}.\n"
            "Give one list for each process, or leave it out to share the cores evenly."
        )


def _cores(flag: Setting) -> tuple[tuple[int, ...], ...] | None:
    if flag.value is None:
        return None
    allowed = "None, or a list of core numbers for each process, such as [[0, 1], [2, 3]]"
    with flag.allowing(allowed):
        sets = [{core.integer(0) for core in cores.items()} for cores in flag.items()]
    if not (sets and all(sets)):
        raise flag.refused(allowed)
    return tuple(tuple(sorted(cores)) for cores in sets)


def _precision(flag: Setting) -> torch.dtype | str | None:
    if flag.value is None:
        return None
    spelled = str(flag.value).strip().lower().removeprefix("torch.")
    if spelled in ("auto", "int16"):
        return spelled
    for dtype, spellings in _PRECISIONS.items():
        if spelled in spellings:
            return dtype
    raise flag.refused(
        "None, 64, 32, 16, 'bf16', 'int16', 'auto', or the same spelled as 'fp32', 'bf16-mixed' "
        "or torch.bfloat16"
    )


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _tables(flag: Setting) -> bool | tuple[str, ...]:
    if isinstance(flag.value, bool):
        return flag.value
    names = _several(flag.value)
    if not all(isinstance(name, str) for name in names):
        raise flag.refused(
            "False, True, or a list of module names, as `named_modules()` gives them"
        )
    return names or False


def _seconds(flag: Setting) -> float | None:
    if flag.value is None or (isinstance(flag.value, numbers.Real) and flag.value == math.inf):
        return None
    with flag.allowing("None, or a number of seconds above 0"):
        return flag.positive()
