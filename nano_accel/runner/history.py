"""What a call of `train` or `train_and_eval` saw."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from nano_accel import NanoAccelError


@dataclasses.dataclass(repr=False)
class History:
    """`steps`, `losses`, `learning_rates` and `metrics` have an item for each step of the call.

    `evaluations` maps a step to the metrics of the evaluation after it.
    """

    steps: list[int] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    learning_rates: list[float] = dataclasses.field(default_factory=list)
    metrics: list[dict[str, float]] = dataclasses.field(default_factory=list)
    evaluations: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        last = f", last loss {self.losses[-1]:.4g}" if self.losses else ""
        return f"History({len(self.steps)} steps{last}, {len(self.evaluations)} evaluations)"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws a panel for each metric, saves it if there is a path, and gives the figure.

        >>> history.plot("curves.png")
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise NanoAccelError(
                'Plotting needs matplotlib.\nInstall it: pip install ".[plot]" in a clone.'
            ) from error
        curves = {
            "training": dict(zip(self.steps, self.metrics, strict=True)),
            "evaluation": self.evaluations,
        }
        seen = (name for curve in curves.values() for row in curve.values() for name in row)
        names = list(dict.fromkeys(["loss", *seen]))
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.2), squeeze=False, layout="constrained"
        )
        for name, panel in zip(names, panels[0], strict=True):
            panel.set(xlabel="step", title=name)
            for (label, curve), style in zip(curves.items(), ("C0-", "C1o-"), strict=True):
                if points := {step: row[name] for step, row in curve.items() if name in row}:
                    panel.plot(list(points), list(points.values()), style, label=label)
                    panel.legend()
        if path is not None:
            figure.savefig(path)
        if path is not None or "inline" in pyplot.get_backend():
            pyplot.close(figure)  # a notebook shows the result, and would show an open one again
        return figure
