"""What an accelerated call did."""

from __future__ import annotations

import dataclasses
import html
from typing import Any

_PARTS = ("data", "forward", "backward", "exchange", "optimizer", "other")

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
        text = f"{self.shared} calls shared, {self.whole} whole"
        if self.shared:
            text += f"; at most {self.largest_share} of {self.largest_batch} rows in a worker"
        return f"{text}; {self.reason}" if self.reason else text


@dataclasses.dataclass
class Report:
    """What the last call of an accelerated function did.

    >>> print(train.report)
    >>> train.report.to_dict()["applied"]
    """

    mode: str = "not called yet"
    num_processes: int = 0
    exchange: str | None = None
    cores: list[list[int]] = dataclasses.field(default_factory=list)
    pinned: bool = False
    threads: int = 0
    applied: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    models: dict[str, ModelCalls] = dataclasses.field(default_factory=dict)
    tuned: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    # Optimizer steps, and worker 0's seconds in each part of the loop. Waiting counts as exchange.
    steps: int = 0
    spent: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(_PARTS, 0.0))
    # For each operator in which one of our kernels raised, and PyTorch's ran instead: the error.
    failed: dict[str, str] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, ready for JSON."""
        return dataclasses.asdict(self)

    def _rows(self) -> list[tuple[str, str]]:
        if not self.num_processes:
            return [("mode", self.mode)]
        several = f", {self.num_processes} processes over {self.exchange}" if self.exchange else ""
        state = "pinned to" if self.pinned else "not pinned, on"
        return [
            ("mode", self.mode + several),
            *((f"worker {rank}", f"{state} cores {c}") for rank, c in enumerate(self.cores)),
            ("threads", f"{self.threads} in worker 0"),
            *(("applied", f"{name}: {what}") for name, what in self.applied.items()),
            *(("skipped", f"{name}: {why}") for name, why in self.skipped.items()),
            *(("failed", f"our {name}: {error}") for name, error in self.failed.items()),
            *(("model", f"{name}: {calls}") for name, calls in self.models.items()),
            *(("tuned", f"{key}: {choice}") for key, choice in self.tuned.items()),
            ("time", f"{self.seconds:.2f} s"),
            *([("step", self._step())] if self.steps else []),
        ]

    def _step(self) -> str:
        parts = (f"{part} {spent / self.steps * 1e3:.2f}" for part, spent in self.spent.items())
        return f"ms, mean of {self.steps}: {', '.join(parts)}"

    def __str__(self) -> str:
        return "\n".join(["nano_accel", *(f"  {key:<9} {text}" for key, text in self._rows())])

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
        return f"<table>{''.join(row.format(k, html.escape(t)) for k, t in self._rows())}</table>"
