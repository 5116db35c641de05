"""Draws each tool's speed-up over plain PyTorch, at its best setting on each workload."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import ratios

_TOOLS = {
    "ddp": ("DDP", "#c9c9c9"),
    "accelerate": ("HF Accelerate", "#e0c068"),
    "fabric": ("Lightning Fabric", "#b39ddb"),
    "compile": ("torch.compile", "#ef9a7a"),
    "ipex": ("IPEX", "#90b8d8"),
    "ours": ("nano_accel", "#0b6e4f"),
}


def draw(record: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = record["steps"]
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(rows), squeeze=False)[0]
    bars = {}
    for axes, (workload, row) in zip(panels, rows.items(), strict=True):
        for place, (tool, (label, colour)) in enumerate(_TOOLS.items()):
            if ms := ratios.fastest(row, lambda name: name.split("-")[0] == tool):  # noqa: B023
                bars[label] = axes.bar(place, row["plain"]["ms"] / ms, color=colour)
                axes.bar_label(bars[label], fmt="%.1f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set(xticks=[], yticks=[], xlabel=workload)
        axes.margins(y=0.1)
        axes.spines[["top", "right", "left"]].set_visible(False)
    cores = record["plan"]["cores"]
    figure.suptitle(f"Times faster than plain PyTorch: {record['cpu']}, {cores} cores", fontsize=11)
    figure.legend(
        bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False, fontsize=9
    )
    figure.savefig(path, dpi=110)
