"""The stored form of an algorithm's progress. Every later release must read each version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nano_accel.config.validator import Setting
from nano_accel.errors import ConfigError
from nano_accel.sparse.masking import Masking

FORMAT_VERSION = 1


def dump(algorithm: Masking) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "step": algorithm.step,
        "random": [{"seed": each._seed, "draws": each._draws} for each in algorithm._members()],
        "parameters": {m.name: {"step": m.step, "target": m.target} for m in algorithm.masked()},
    }


def checked(state: Any) -> dict[str, Any]:
    """A copy of `state`, in today's form."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ConfigError("This is no sparsity state.\nGive what `algorithm.state_dict()` gave.")
    given = Setting(state, "the sparsity state")
    if (version := given.entries()["format_version"].integer(1)) > FORMAT_VERSION:
        raise ConfigError(
            f"The sparsity state has format_version {version}, and this release reads up to "
            f"{FORMAT_VERSION}.\nUpgrade nano_accel."
        )
    fields = _all_of(given, "format_version", "step", "random", "parameters")
    random = [_all_of(each, "seed", "draws") for each in fields["random"].items()]
    layers = {n: _all_of(v, "step", "target") for n, v in fields["parameters"].entries().items()}
    return {
        "format_version": FORMAT_VERSION,
        "step": fields["step"].integer(0),
        "random": [{name: value.integer() for name, value in each.items()} for each in random],
        "parameters": {
            name: {"step": each["step"].integer(0), "target": each["target"].number(0, 1)}
            for name, each in layers.items()
        },
    }


def check_fit(state: dict[str, Any], names: list[str], entries: int) -> None:
    if odd := sorted(state["parameters"].keys() ^ names) or len(state["random"]) != entries:
        what = f"it and this model differ in {odd}" if odd is not True else "its group differs"
        raise ConfigError(
            f"The sparsity state does not fit: {what}.\n"
            "Use the model and the sparsity settings that it was saved with."
        )


def restore(algorithm: Masking, state: dict[str, Any]) -> None:
    for member, random in zip(algorithm._members(), state["random"], strict=True):
        member._seed, member._draws = random["seed"], random["draws"]
        for masked in member.masked():
            own = state["parameters"][masked.name]
            masked.step, masked.target = own["step"], own["target"]
            member._prepare(masked)


def _all_of(setting: Setting, *keys: str) -> dict[str, Setting]:
    return setting.fields(keys, keys)
