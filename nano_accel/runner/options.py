"""The runner's keys, checked, and told apart from the flags of `accelerate`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler

from nano_accel import ConfigError, accelerate
from nano_accel.config.validator import Setting, spelled
from nano_accel.runner import callbacks

LENGTHS = ("num_epochs", "num_steps", "max_steps")
_NEEDS = {
    "checkpoint_steps": "model_dir",
    "keep_checkpoints": "model_dir",
    "is_pretrained_checkpoint": "checkpoint_path",
}
_NUMBER_FLAGS: dict[str, Callable[[Setting], Any]] = {
    "num_processes": Setting.integer,
    "timeout": Setting.number,
}


def _count(setting: Setting) -> int:
    return setting.integer(1)


def _scale(setting: Setting) -> float | str:
    with setting.allowing("a number above 0, or 'dynamic'"):
        return "dynamic" if spelled(setting.value) == "dynamic" else setting.positive()


def _path(setting: Setting) -> Path:
    value = setting.value
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip() or "\0" in str(value):
        raise setting.refused("a path, in quotes if it looks like a number")
    if "://" in str(value):
        raise setting.refused("a path on a mounted file system")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _flag(name: str, setting: Setting) -> Any:
    """A number or a truth value may be written in any way that the runner's own keys take."""
    if isinstance(setting.value, (str, float)):
        with contextlib.suppress(ConfigError):  # `accelerate` says what is allowed
            return _NUMBER_FLAGS.get(name, Setting.boolean)(setting)
    return setting.value


def _key(read: Callable[[Setting], Any], default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


@dataclasses.dataclass(frozen=True)
class Settings:
    flags: dict[str, Any]
    num_epochs: int | None = _key(_count)
    num_steps: int | None = _key(_count)
    max_steps: int | None = _key(_count)
    steps_per_epoch: int | None = _key(_count)
    eval_steps: int | None = _key(_count)
    eval_frequency: int | None = _key(_count)
    log_steps: int = _key(_count, 50)
    model_dir: Path | None = _key(_path)
    checkpoint_steps: int | None = _key(_count)
    keep_checkpoints: int | None = _key(_count)
    autoload_last_checkpoint: bool = _key(Setting.boolean, True)
    checkpoint_path: Path | None = _key(_path)
    is_pretrained_checkpoint: bool = _key(Setting.boolean, False)
    grad_accum_steps: int = _key(_count, 1)
    max_gradient_norm: float | None = _key(Setting.positive)
    max_gradient_value: float | None = _key(Setting.positive)
    loss_scaling_factor: float | str | None = _key(_scale)
    hooks: tuple[Any, ...] = _key(callbacks.checked, ())
    progress: bool = _key(Setting.boolean, True)

    def accelerated(self, function: Callable[..., Any]) -> Any:
        flags = dict(self.flags)
        if self.loss_scaling_factor is not None:  # or precision=16 would scale the loss again
            names = flags.get("disable", ())
            flags["disable"] = ["loss_scale", *([names] if isinstance(names, str) else names)]
        return accelerate(function, **flags)

    def uses_whole_batches(self, *loaders: Any) -> bool:
        """Whether each worker gets batches of its own, by the table in docs/data-modes.md."""
        split = self.flags.get("split_batches")
        samplers = (getattr(loader, "sampler", None) for loader in loaders)
        distributed = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
        return bool(self.flags.get("auto_lr")) or split is False or (distributed and not split)

    def to_yaml(self) -> str:
        """What `from_config` reads. Objects can't be written, so they are named in comments."""
        import yaml

        lines = []
        for name, value in ({key: getattr(self, key) for key in _READERS} | self.flags).items():
            is_text = isinstance(value, os.PathLike) or name == "precision"
            try:
                lines.append(yaml.safe_dump({name: str(value) if is_text else value}))
            except yaml.YAMLError:
                kinds = value if isinstance(value, (list, tuple)) else [value]
                lines.append(f"# {name}: {', '.join(type(each).__name__ for each in kinds)}\n")
        return "".join(lines)


_READERS = {f.name: f.metadata["read"] for f in dataclasses.fields(Settings) if f.metadata}
_FLAGS = typing.get_args(typing.get_type_hints(accelerate)["flags"])[0]
_KNOWN = [*_READERS, *_FLAGS.__annotations__]


def parse(source: Setting, overrides: dict[str, Any]) -> Settings:
    """An override replaces a key of `source`, and one of None removes it."""
    source.check_depth()
    replaced = set(map(spelled, overrides))
    if any(overrides.get(name) is not None for name in LENGTHS):
        replaced.update(LENGTHS)
    given = {name: entry for name, entry in source.fields(_KNOWN).items() if name not in replaced}
    given |= Setting(overrides, "Runner").fields(_KNOWN)
    own = {name: _READERS[name](entry) for name, entry in given.items() if name in _READERS}
    for rivals in (LENGTHS, ("max_gradient_norm", "max_gradient_value")):
        if len(both := [name for name in rivals if name in own]) > 1:
            raise source.error(f"{' and '.join(both)} conflict.\nKeep one of them.")
    for name, needed in _NEEDS.items():
        if own.get(name) and needed not in own:
            raise source.error(f"{name} needs {needed}.\nGive {needed}, or leave {name} out.")
    flags = {name: _flag(name, entry) for name, entry in given.items() if name not in _READERS}
    try:
        accelerate(**flags)
    except ConfigError as error:
        raise source.error(str(error)) from None
    return Settings(flags, **own)
