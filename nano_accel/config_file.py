"""The one YAML and JSON reader, and the checks that name a bad setting's file, key and cause."""

from __future__ import annotations

import collections
import dataclasses
import decimal
import itertools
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

# docs/runner.md states these limits. YAML's are lower, since its parser is slow pure Python.
_MAX_JSON_BYTES, _MAX_YAML_BYTES = 1 << 20, 64 << 10
_MAX_YAML_NODES = 8000
_MAX_EXPANDED_CHARACTERS = 256 << 10
_MAX_DEPTH = 32

_TOO_DEEP = f"it is nested too deeply.\nUse at most {_MAX_DEPTH} levels of lists and mappings."
_USE_JSON = "Match several layers with one param_filter, or use JSON."
_NO_BREAK = "Replace the no-break space (U+00A0) with a space, or put quotes around its value."
_NOT_TEXT = "this is not UTF-8 text.\nSave the file as UTF-8."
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

    def check_depth(self) -> None:
        """Refuses what would overflow the stack of code that recurses into the value."""
        level = [self.value]
        for _ in range(_MAX_DEPTH + 1):
            nested = {id(v): v for v in level if isinstance(v, (dict, list, tuple))}.values()
            if not nested:
                return
            level = [
                v for each in nested for v in (each.values() if isinstance(each, dict) else each)
            ]
        raise self.error(_TOO_DEEP)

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
    """What a `.yaml`, `.yml` or `.json` file holds. Nothing in the file can run code."""
    source = os.fspath(path)
    try:
        with Path(source).expanduser().open("rb") as file:
            data = file.read(_MAX_JSON_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{source}: can't read it: {cause}.\nGive the path of a YAML or JSON file."
        ) from None
    parse = {".yaml": _yaml, ".yml": _yaml, ".json": _json}.get(Path(source).suffix.lower())
    if parse is None:
        raise ConfigError(
            f"{source}: its name does not tell its format.\nEnd it in .yaml, .yml or .json."
        )
    try:
        setting = Setting(parse(data), source)
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
    if setting.value is None:
        raise setting.error("it holds no settings.\nWrite them as keys with values.")
    setting.check_depth()
    return setting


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


def _json(data: bytes) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"{key!r} is given twice.\nKeep one of them.")
        return found

    if len(data) > _MAX_JSON_BYTES:
        raise ValueError(
            f"it is larger than {_MAX_JSON_BYTES >> 20} MiB, the limit for JSON.\n"
            "Match several layers with one param_filter."
        )
    try:
        return json.loads(data, object_pairs_hook=mapping) if data.strip() else None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"line {_line_of(data, error.start)}: {_NOT_TEXT}") from None
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: not valid JSON: {error.msg}."
        raise ValueError(cause + _json_hint(error)) from None


def _line_of(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "\nJSON has no comments. Remove it, or use YAML."
    if before.endswith(",") and after.startswith(("]", "}")):
        return "\nRemove the comma after the last item."
    if after.startswith("\xa0"):
        return f"\n{_NO_BREAK}"
    return f"\n{_FENCE}" if after.startswith("`") else ""


def _yaml(data: bytes) -> Any:
    import yaml

    if len(data) > _MAX_YAML_BYTES:
        raise ValueError(
            f"it is larger than {_MAX_YAML_BYTES >> 10} KiB, the limit for YAML.\n{_USE_JSON}"
        )
    try:
        return yaml.load(data, _yaml_loader())
    except yaml.reader.ReaderError as error:
        if error.encoding != "unicode":
            raise ValueError(f"line {_line_of(data, error.position)}: {_NOT_TEXT}") from None
        raise ValueError(
            f"it holds the control character U+{error.character:04X}.\n"
            "Remove it, and save the file as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hints = {"alias": "Put quotes around a value that starts with *.", "\\t": "Use spaces."}
        hints["'`'"] = _FENCE
        hint = "".join(f"\n{fix}" for sign, fix in hints.items() if sign in cause)
        raise ValueError(f"{line}not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two: a wrong !!tag
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}.") from None


def _yaml_loader() -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Keeps to the limits as it parses, before any alias or merge key is expanded."""

        def __init__(self, stream: bytes) -> None:
            super().__init__(stream)
            self._depth = self._nodes = 0
            # Each finished node's characters and levels, with its aliases written out.
            self._expanded: dict[yaml.Node, tuple[int, int]] = {}

        def scan_plain(self) -> Any:
            token = super().scan_plain()
            # It looks like indentation but is none, so a key would land in the wrong mapping.
            if "\xa0" in token.value:
                raise _at(token, f"{token.value!r:.80} has a no-break space.\n{_NO_BREAK}")
            return token

        def compose_node(self, parent: Any, index: Any) -> Any:
            event = self.peek_event()
            self._nodes += 1
            if self._nodes > _MAX_YAML_NODES:
                cause = f"it has over {_MAX_YAML_NODES:,} keys and values, the limit for YAML."
                raise _at(event, f"{cause}\n{_USE_JSON}")
            if self._depth > _MAX_DEPTH:
                raise _at(event, _TOO_DEEP)
            self._depth += 1
            node: Any = super().compose_node(parent, index)
            self._depth -= 1
            if not isinstance(event, yaml.AliasEvent):
                self._expanded[node] = self._measure(node)
            elif node not in self._expanded:
                raise _at(event, f"*{event.anchor} is recursive.\nUse it outside its own value.")
            return node

        def _measure(self, node: Any) -> tuple[int, int]:
            if isinstance(node, yaml.ScalarNode):
                return len(node.value) + 1, 0
            is_mapping = isinstance(node, yaml.MappingNode)
            children = itertools.chain.from_iterable(node.value) if is_mapping else node.value
            measures = [self._expanded[child] for child in children]
            size = 1 + sum(size for size, _ in measures)
            depth = 1 + max((depth for _, depth in measures), default=0)
            if size > _MAX_EXPANDED_CHARACTERS:
                raise _at(
                    node,
                    f"its aliases expand to over {_MAX_EXPANDED_CHARACTERS >> 10} KiB.\n"
                    "Use fewer aliases and merge keys inside each other.",
                )
            if depth > _MAX_DEPTH:
                raise _at(node, _TOO_DEEP)
            return size, depth

        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if isinstance(key.value, Hashable):
                    if key.value in seen:
                        raise _at(key, f"{key.value!r} is given twice.\nKeep one of them.")
                    seen.add(key.value)
            return node

        def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
            """Numbers as people mean them. YAML 1.1 has 2:4 as 124, 010 as 8, 1e-3 as text."""
            tag: str = super().resolve(kind, value, implicit)
            if kind is not yaml.ScalarNode or not implicit[0]:
                return tag
            if re.fullmatch(r"[-+]?\d[\d_]*", value):
                return "!decimal"
            if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value):
                return "tag:yaml.org,2002:float"
            if ":" in value or tag.endswith("timestamp"):
                return self.DEFAULT_SCALAR_TAG
            return "tag:yaml.org,2002:null" if value == "None" else tag

    Loader.add_constructor("!decimal", lambda _, node: int(node.value.replace("_", "")))
    return Loader


def _at(place: Any, cause: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {cause}")
