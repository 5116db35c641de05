"""What an accelerated call did."""

from __future__ import annotations

import dataclasses
import html
import os
from collections.abc import Iterable
from typing import Any

# With its colour in a notebook.
_PARTS = {
    "data": "#e69f00",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "exchange": "#d55e00",
    "optimizer": "#009e73",
    "tuning": "#cc79a7",
    "other": "#999999",
}
# Passes that only serve the others.
_BACKGROUND = "allocator", "tuning", "timing", "loss_scale"
_MOST_LINES, _WIDEST, _MOST_CUTS = 15, 160, 3

SINGLE, SPLIT, WHOLE_BATCHES = "one process", "split", "whole batches"


@dataclasses.dataclass
class ModelCalls:
    """How often one model was called with its batch split (`shared`), and how often whole."""

    shared: int = 0
    whole: int = 0
    largest_batch: int = 0
    largest_share: int = 0
    reason: str | None = None

    def __str__(self) -> str:
        if not self.shared:
            return self.reason or "no call was shared"
        text = f"{self.shared} calls shared, {self.whole} whole"
        text += f"; at most {self.largest_share} of {self.largest_batch} rows in a worker"
        return f"{text}; {self.reason}" if self.reason else text


@dataclasses.dataclass
class Report:
    """What the last call of an accelerated function did. Printing it gives a summary.

    >>> print(train.report)
    >>> train.report.to_dict()["applied"]
    """

    mode: str = "not called yet"
    num_processes: int = 0
    # Where more were asked for.
    why_one_process: str | None = None
    exchange: str | None = None
    cores: list[list[int]] = dataclasses.field(default_factory=list)
    pinned: bool = False
    threads: int = 0
    applied: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    models: dict[str, ModelCalls] = dataclasses.field(default_factory=dict)
    tuned: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    # The loop's steps, and worker 0's seconds in each part of the loop. Waiting counts as exchange.
    steps: int = 0
    spent: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(_PARTS, 0.0))
    # For each operator in which one of our kernels raised, and PyTorch's ran instead: the error.
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    # How often each operator ran in a kernel that we chose, and how often each other pass acted.
    operators: dict[str, int] = dataclasses.field(default_factory=dict)
    uses: dict[str, int] = dataclasses.field(default_factory=dict)
    # The seconds of forward and backward that those kernels took.
    in_kernels: float = 0.0
    # For each model that has been timed both ways: how many times as fast as plain it ran with us.
    gains: dict[str, float] = dataclasses.field(default_factory=dict)
    # How often each line needed a value in the middle of a model's call, which ends a record.
    cuts: dict[str, int] = dataclasses.field(default_factory=dict)
    # What would help most, best first.
    advice: list[str] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, ready for JSON."""
        return dataclasses.asdict(self)

    def count(self, name: str, *, is_operator: bool = False) -> None:
        counts = self.operators if is_operator else self.uses
        counts[name] = counts.get(name, 0) + 1

    def include(self, other: Report) -> None:
        """Adds what another thread of the call did. This one is taken to have waited for it."""
        add_counts(self.operators, other.operators)
        add_counts(self.uses, other.uses)
        add_counts(self.cuts, other.cuts)
        for name in other.applied.keys() - self.applied.keys():
            self.applied[name] = other.applied[name]
            self.skipped.pop(name, None)
        for part in _PARTS.keys() - {"other"}:
            self.spent[part] += other.spent[part]
            self.spent["other"] = max(0.0, self.spent["other"] - other.spent[part])
        self.steps += other.steps
        self.in_kernels += other.in_kernels
        self.models, self.tuned = other.models | self.models, other.tuned | self.tuned
        self.failed, self.gains = other.failed | self.failed, other.gains | self.gains

    def acting_passes(self) -> list[str]:
        """Those that changed how the loop ran, less the operators."""
        return [name for name in self.applied if name not in (*_BACKGROUND, *self.operators)]

    def shares(self) -> dict[str, float]:
        """Each part's share of the time, where it has any. Tuning is no part of a step."""
        parts = {part: spent for part, spent in self.spent.items() if spent and part != "tuning"}
        return {part: spent / sum(parts.values()) for part, spent in parts.items()}

    def _rows(self) -> list[tuple[str, str]]:
        if not self.num_processes:
            return [("mode", self.mode)]
        rows = [("mode", self._mode()), *self._work()]
        last = [*self._times(), *(("try", each) for each in self.advice[:2])]
        notes = [
            *(("failed", f"our {name}: {error}") for name, error in self.failed.items()),
            *(("measured", f"{name}: {_gain(gain)}") for name, gain in self.gains.items()),
            *(("model", f"{name}: {calls}") for name, calls in self.models.items()),
        ]
        room = _MOST_LINES - 1 - len(rows) - len(last)
        if len(notes) > room:
            notes[room - 1 :] = [("", f"and {len(notes) - room + 1} more, in the report's fields")]
        return [(key, _one_line(text)) for key, text in (*rows, *notes, *last)]

    def _mode(self) -> str:
        threads = _counted(self.threads, "thread")
        if not self.exchange:
            pinned = f", pinned to cores {_span(self.cores[0])}" if self.pinned else ""
            why = f": {self.why_one_process}" if self.why_one_process else ""
            return f"{self.mode}, {threads}{pinned}{why}"
        cores = " | ".join(map(_span, self.cores))
        state = "pinned to" if self.pinned else "not pinned, on"
        processes = f"{self.num_processes} processes over {self.exchange}"
        return f"{self.mode}, {processes}, {threads} each, {state} cores {cores}"

    def _work(self) -> Iterable[tuple[str, str]]:
        in_models = self.spent["forward"] + self.spent["backward"]
        if self.operators:
            share = f": {self.in_kernels / in_models:.0%} of the model's time" if in_models else ""
            yield "operators", ", ".join(self.operators) + share
        if passes := self.acting_passes():
            yield "applied", ", ".join(passes)
        if lines := sorted(self.cuts, key=self.cuts.__getitem__, reverse=True)[:_MOST_CUTS]:
            named = (f"{os.path.basename(x)} ({_counted(self.cuts[x], 'time')})" for x in lines)
            yield "cut at", ", ".join(named)

    def _times(self) -> Iterable[tuple[str, str]]:
        tuning = self.spent["tuning"]
        yield "time", f"{self.seconds:.2f} s" + f", {tuning:.2f} of them tuning" * (tuning >= 0.005)
        if shares := self.shares():
            parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
            total = sum(self.spent[part] for part in shares) / max(self.steps, 1) * 1e3
            mean = f"{total:.2f} ms, mean of {self.steps}: " if self.steps else ""
            yield "step" if self.steps else "spent", mean + parts

    def __str__(self) -> str:
        return "\n".join(["nano_accel", *(f"  {key:<9} {text}" for key, text in self._rows())])

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
        rows = [row.format(key, html.escape(text) + self._bar(key)) for key, text in self._rows()]
        return f"<table>{''.join(rows)}</table>"

    def _bar(self, key: str) -> str:
        if key not in ("step", "spent"):
            return ""
        piece = (
            '<div title="{0} {1:.0%}" style="width:{1:.1%};background:{2};color:#fff;'
            'overflow:hidden;white-space:nowrap;text-indent:4px">{0}</div>'
        )
        pieces = (piece.format(part, share, _PARTS[part]) for part, share in self.shares().items())
        return f'<div style="display:flex;width:36em">{"".join(pieces)}</div>'


def _gain(gain: float) -> str:
    if gain < 1:
        return (
            f"with our kernels, forward and backward took {1 / gain:.2f} times as long as plain's"
        )
    return f"with our kernels, forward and backward ran {gain:.2f} times as fast as plain's"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _span(cores: list[int]) -> str:
    is_run = len(cores) > 1 and cores == [*range(cores[0], cores[-1] + 1)]
    return f"{cores[0]}-{cores[-1]}" if is_run else ",".join(map(str, cores))


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def add_counts(own: dict[str, int], more: dict[str, int]) -> None:
    for name, count in more.items():
        own[name] = own.get(name, 0) + count
