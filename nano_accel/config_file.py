"""The one YAML and JSON reader, and the checks that name a bad setting's file, key and cause."""

from __future__ import annotations

import dataclasses
import decimal
import json
import math
import numbers
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nano_accel.config import unknown
from nano_accel.errors import ConfigError

_LARGEST_FILE = 2**24
_FENCE = "Remove the ``` lines around the settings."
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value, with the file or flag that it came from and its key in there."""

    value: Any
    source: str
    key: str = ""

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.source}: {self.key + ': ' if self.key else ''}{cause}")

    def refused(self, allowed: str) -> ConfigError:
        return self.error(f"{self.value!r:.80} is not allowed.\nAllowed: {allowed}.")

    def entries(self) -> dict[Any, Setting]:
        """A mapping whose keys are the user's own, as they were written."""
        if not isinstance(self.value, Mapping):
            raise self.refused("keys with values")
        prefix = f"{self.key}." if self.key else ""
        return {k: Setting(v, self.source, f"{prefix}{k}") for k, v in self.value.items()}

    def fields(self, known: Sequence[str], required: Iterable[str] = ()) -> dict[str, Setting]:
        """A mapping with `known` keys in any letter case. It leaves out those that are None."""
        found: dict[str, Setting] = {}
        for key, entry in self.entries().items():
            name = spelled(key)
            if name not in known:
                raise self.error(unknown("key", name, known))
            if name in found:
                raise self.error(f"{name!r} is given twice.\nKeep one of them.")
            found[name] = entry
        found = {name: entry for name, entry in found.items() if entry.value is not None}
        for name in required:
            if name not in found:
                raise self.error(f"{name!r} is missing.\nGive it a value.")
        return found

    def items(self) -> list[Setting]:
        if isinstance(self.value, (str, bytes, Mapping)) or not isinstance(self.value, Iterable):
            raise self.refused("a list")
        return [Setting(v, self.source, f"{self.key}[{i}]") for i, v in enumerate(self.value)]

    def number(self, low: float = -math.inf, high: float = math.inf) -> float:
        """A finite number from `low` to `high`, which may be written as "1e-3" or "90%"."""
        number = _number(self.value)
        if not (math.isfinite(number) and low <= number <= high):
            examples = ', such as 0.9 or "90%"' if (low, high) == (0, 1) else ""
            raise self.refused(f"a number{_range(low, high)}{examples}")
        return number

    def integer(self, low: float = -math.inf, high: float = math.inf) -> int:
        number = math.nan if "%" in str(self.value) else _number(self.value)
        if not (number.is_integer() and low <= number <= high):
            raise self.refused(f"a whole number{_range(low, high)}")
        return int(self.value if isinstance(self.value, numbers.Integral) else number)

    def boolean(self) -> bool:
        if spelled(self.value) not in _TRUTH:
            raise self.refused("true or false")
        return _TRUTH[spelled(self.value)]

    def choice(self, kind: str, known: Sequence[str]) -> str:
        """One of `known`, in any letter case. `kind` is what the error calls it."""
        if spelled(self.value) not in known:
            raise self.error(unknown(kind, spelled(self.value)[:80], known))
        return spelled(self.value)


def spelled(word: object) -> str:
    """The one spelling of a key or a choice: "Drop-Fraction" is "drop_fraction"."""
    return re.sub(r"[-\s]+", "_", str(word).strip().lower())


def read(path: str | os.PathLike[str]) -> Setting:
    """What a YAML or JSON file holds. Nothing in the file can run code."""
    source = os.fspath(path)
    text = _text(source)
    try:
        value = _json(text) if _is_json(source, text) else _yaml(text)
    except RecursionError:
        raise ConfigError(f"{source}: it is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{source}: line {error.lineno}: not valid JSON: {error.msg}.{_json_hint(error)}"
        ) from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
    if value is None:
        raise ConfigError(f"{source}: it holds no settings.\nWrite them as `key: value` lines.")
    return Setting(value, source)


def _number(value: Any) -> float:
    """NaN for what is not a number."""
    try:
        if isinstance(value, str):
            text = value.strip()
            # In binary, 99.9 / 100 is not 0.999.
            return float(decimal.Decimal(text[:-1]) / 100 if text.endswith("%") else text)
        return math.nan if isinstance(value, (bool, bytes)) else float(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError):
        return math.nan


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}" if low > -math.inf else f" up to {high}"
    return f" of {low} or more" if low > -math.inf else ""


def _text(source: str) -> str:
    try:
        with Path(source).expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{source}: can't read it: {cause}.\nGive the path of a YAML or JSON file."
        ) from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{source}: it is too large for settings.\nGive a YAML or JSON file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{source}: line {line}: this is not UTF-8 or UTF-16 text.\nSave the file as UTF-8."
        ) from None
    # Text pasted from a web page is indented with no-break spaces.
    return text.lstrip("\ufeff").replace("\xa0", " ")


def _is_json(source: str, text: str) -> bool:
    """JSON is YAML too, except when it is indented with tabs."""
    return source.lower().endswith(".json") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _json(text: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{max(keys, key=keys.count)!r} is given twice.\nKeep one of them.")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=mapping) if text.strip() else None


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "\nJSON has no comments. Remove it, or use YAML."
    if before.endswith(",") and after.startswith(("]", "}")):
        return "\nRemove the comma after the last item."
    return f"\n{_FENCE}" if after.startswith("`") else ""


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads numbers as people mean them. YAML 1.1 has 2:4 as 124, 010 as 8, 1e-3 as text."""

        def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
            tag: str = super().resolve(kind, value, implicit)
            if kind is not yaml.ScalarNode or not implicit[0]:
                return tag
            if re.fullmatch(r"[-+]?\d[\d_]*", value):
                return "!decimal"
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
                return "tag:yaml.org,2002:float"
            if ":" in value or tag.endswith("timestamp"):
                return self.DEFAULT_SCALAR_TAG
            return "tag:yaml.org,2002:null" if value == "None" else tag

        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if isinstance(key.value, Hashable):
                    if key.value in seen:
                        place = f"line {key.start_mark.line + 1}: {key.value!r}"
                        raise ValueError(f"{place} is given twice.\nKeep one of them.")
                    seen.add(key.value)
            return node

    Loader.add_constructor("!decimal", lambda _, node: int(node.value.replace("_", "")))
    try:
        # Deep construction refuses a value that contains itself.
        loader = Loader(text)
        node = loader.get_single_node()
        return None if node is None else loader.construct_object(node, deep=True)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hints = {"alias": "Put quotes around a value that starts with *.", "\\t": "Use spaces."}
        hints["'`'"] = _FENCE
        hint = "".join(f"\n{fix}" for sign, fix in hints.items() if sign in cause)
        raise ValueError(f"{line}not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two: a wrong !!tag
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}.") from None
