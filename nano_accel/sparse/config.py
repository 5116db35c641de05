"""Turns a number, a dict, a list or a file into an algorithm."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from nano_accel.config import reader
from nano_accel.config.validator import Setting, spelled
from nano_accel.errors import ConfigError
from nano_accel.sparse import settings
from nano_accel.sparse.algorithms import GMP, SET, RigL, Static
from nano_accel.sparse.base import SparsityAlgorithm
from nano_accel.sparse.masking import Masking

_BY_NAME: dict[str, Any] = {"static": Static, "gmp": GMP, "set": SET, "rigl": RigL}


class Group(SparsityAlgorithm):
    """Several algorithms or configs. A parameter follows the first whose filter matches it.

    >>> Group([GMP(schedule, param_filter="encoder.*.weight"), {"sparsity": 0.5}])
    """

    def __init__(self, *entries: Any) -> None:
        given = entries[0] if len(entries) == 1 else entries
        given = given if isinstance(given, Setting) else Setting(given, "Group")
        given.check_depth()
        items = given.items() if isinstance(given.value, (list, tuple)) else [given]
        if not items:
            raise given.refused("a list of one entry or more")
        self._entries = [member for item in items for member in _build(item)._members()]

    def update(self, optimizer: Optimizer | None = None) -> None:
        for member in self._entries:
            member.update(optimizer)

    def _members(self) -> list[Masking]:
        return self._entries


def configure(config: Any) -> SparsityAlgorithm:
    """The algorithm for a number, a dict, a list of dicts, or the path of a YAML or JSON file.

    >>> configure({"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 100}})
    """
    return _build(_loaded(config))


def _loaded(config: Any) -> Setting:
    """`config`, or what its file holds now."""
    given = config if isinstance(config, Setting) else Setting(config, "sparsity")
    given.check_depth()
    if isinstance(given.value, str):
        with contextlib.suppress(ConfigError):
            given.number()
            return given
    return reader.read(given.value) if isinstance(given.value, (str, os.PathLike)) else given


def _build(given: Setting) -> SparsityAlgorithm:
    value = given.value
    if isinstance(value, SparsityAlgorithm):
        return value
    if isinstance(value, (list, tuple)):
        return Group(given)
    if isinstance(value, type):
        raise given.refused(f"an object, such as {value.__name__}(0.9), and not its class")
    if not isinstance(value, Mapping):
        if given.number(0, 1) == 1:
            raise given.refused("a sparsity below 1, since 1 would prune every weight")
        return Static(given.number())
    fields = given.fields(settings.KEYS)
    if [*fields] == ["sparsity"] and _is_config(fields["sparsity"].value):
        return _build(fields["sparsity"])
    chosen = fields.get("algorithm")
    return _BY_NAME[chosen.choice("algorithm", list(_BY_NAME)) if chosen else "static"](given)


def _is_config(value: Any) -> bool:
    """A file may hold the whole config under `sparsity:`, as the runner's does."""
    if isinstance(value, Mapping):
        return any(spelled(key) in settings.KEYS for key in value)
    return isinstance(value, list)
