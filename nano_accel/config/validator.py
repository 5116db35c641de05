"""The one validator of flags and settings. Its errors name the source, the key and the cause."""

from __future__ import annotations

import contextlib
import dataclasses
import decimal
import difflib
import math
import numbers
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nano_accel.errors import ConfigError

MAX_DEPTH = 32
TOO_DEEP = f"it is nested too deeply.\nUse at most {MAX_DEPTH} levels of lists and mappings."
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value, with the file or flag that it came from and its key in there.

    A `strict` one is a keyword of `accelerate`. It has no source, and a number in it must be of
    the right type: not "2", nor 2.0 for a whole number.
    """

    value: Any
    source: str
    key: str = ""
    strict: bool = False

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.source}: {self.key + ': ' if self.key else ''}{cause}")

    def refused(self, allowed: str) -> ConfigError:
        if self.strict:
            return ConfigError(f"{self.key} is {self.value!r:.200}.\nAllowed: {allowed}.")
        return self.error(f"{self.value!r:.80} is not allowed.\nAllowed: {allowed}.")

    @contextlib.contextmanager
    def allowing(self, allowed: str) -> Iterator[None]:
        """If a check inside fails, the error shows this whole value and says `allowed`."""
        try:
            yield
        except (ConfigError, TypeError):  # a 0-d tensor only seems to be iterable
            raise self.refused(allowed) from None

    def check_depth(self) -> None:
        """Refuses what would overflow the stack of code that recurses into the value."""
        level = [self.value]
        for _ in range(MAX_DEPTH + 1):
            nested = {id(v): v for v in level if isinstance(v, (dict, list, tuple))}.values()
            if not nested:
                return
            level = [
                v for each in nested for v in (each.values() if isinstance(each, dict) else each)
            ]
        raise self.error(TOO_DEEP)

    def entries(self) -> dict[Any, Setting]:
        """A mapping whose keys are the user's own, as they were written."""
        if not isinstance(self.value, Mapping):
            raise self.refused("keys with values")
        prefix = f"{self.key}." if self.key else ""
        return {k: self._part(v, f"{prefix}{k}") for k, v in self.value.items()}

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
        return [self._part(v, f"{self.key}[{i}]") for i, v in enumerate(self.value)]

    def number(self, low: float = -math.inf, high: float = math.inf) -> float:
        """A finite number from `low` to `high`, which may be written as "1e-3" or "90%"."""
        is_typed = not self.strict or isinstance(self.value, numbers.Real)
        number = _number(self.value) if is_typed else math.nan
        if not (math.isfinite(number) and low <= number <= high):
            examples = ', such as 0.9 or "90%"' if (low, high) == (0, 1) else ""
            raise self.refused(f"a number{_range(low, high)}{examples}")
        return number

    def positive(self) -> float:
        with self.allowing("a number above 0"):
            return self.number(math.ulp(0))

    def integer(self, low: float = -math.inf, high: float = math.inf) -> int:
        is_typed = _is_index(self.value) if self.strict else "%" not in str(self.value)
        number = _number(self.value) if is_typed else math.nan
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

    def literal(self, values: Sequence[Any]) -> Any:
        """One of `values`, and of its type, so 1 is not True. Text takes any letter case."""
        given = self.value.lower() if isinstance(self.value, str) else self.value
        if any(type(given) is type(value) and given == value for value in values):
            return given
        raise self.refused(", ".join(map(repr, values)))

    def _part(self, value: Any, key: str) -> Setting:
        return Setting(value, self.source, key, self.strict)


def spelled(word: object) -> str:
    """The one spelling of a key or a choice: "Drop-Fraction" is "drop_fraction"."""
    return re.sub(r"[-\s]+", "_", str(word).strip().lower())


def unknown(kind: str, name: object, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"There is no {kind} {name!r}.{hint}\nAllowed: {', '.join(known)}."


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


def _is_index(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}" if low > -math.inf else f" up to {high}"
    return f" of {low} or more" if low > -math.inf else ""
