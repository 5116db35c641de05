"""The one YAML and JSON reader."""

from __future__ import annotations

import collections
import itertools
import json
import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from nano_accel.config.validator import MAX_DEPTH, TOO_DEEP, Setting
from nano_accel.errors import ConfigError

# docs/runner.md states these limits. YAML's are lower, since its parser is slow pure Python.
_MAX_JSON_BYTES, _MAX_YAML_BYTES = 1 << 20, 64 << 10
_MAX_YAML_NODES = 8000
_MAX_EXPANDED_CHARACTERS = 256 << 10

_USE_JSON = "Match several layers with one param_filter, or use JSON."
_NO_BREAK = "Replace the no-break space (U+00A0) with a space, or put quotes around its value."
_NOT_TEXT = "this is not UTF-8 text.\nSave the file as UTF-8."
_FENCE = "Remove the ``` lines around the settings."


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
        raise ValueError(TOO_DEEP) from None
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
            if self._depth > MAX_DEPTH:
                raise _at(event, TOO_DEEP)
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
            if depth > MAX_DEPTH:
                raise _at(node, TOO_DEEP)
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
