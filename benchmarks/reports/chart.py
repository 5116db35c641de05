"""Draws the speed-up over plain PyTorch on each job: the best peer's, and ours."""

from __future__ import annotations

from pathlib import Path

from benchmarks.jobs.groups import GROUPS
from benchmarks.reports import ratios
from benchmarks.reports.store import Record

_PANELS = (("tiny", "small"), ("large",), ("library-small",), ("library-large",))
_COLOURS = ("#9d9d9d", "#0b6e4f")
_WIDTH = 0.38


def draw(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    lines = ([job for name in groups for job in GROUPS[name]] for groups in _PANELS)
    panels = [jobs for jobs in lines if record.jobs.keys() & jobs]
    figure = Figure(figsize=(9, 0.8 + 1.4 * len(panels)), layout="constrained")
    bars = {}
    for axes, jobs in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        for order, (label, comparison) in enumerate(ratios.OVER_PLAIN.items()):
            found = [comparison.on(record.jobs.get(job, {})) for job in jobs]
            places = [place + (order - 0.5) * _WIDTH for place in range(len(jobs))]
            heights = [ratio or 0 for ratio in found]
            bars[label] = axes.bar(places, heights, _WIDTH, color=_COLOURS[order])
            axes.bar_label(bars[label], [f"{r:.1f}" if r else "none" for r in found], fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set(xticks=range(len(jobs)), xticklabels=jobs, yticks=[])
        axes.tick_params(labelsize=8)
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"Speed-up in float32: {record.machine}", fontsize=11)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
