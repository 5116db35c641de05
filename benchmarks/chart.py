"""Draws each tool's speed-up over plain PyTorch, at its best float32 setting."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import ratios, suite

_TOOLS = {
    "tuned": ("tuned by hand", "#8d8d8d"),
    "ddp": ("DDP", "#c9c9c9"),
    "accelerate": ("HF Accelerate", "#e0c068"),
    "fabric": ("Lightning Fabric", "#b39ddb"),
    "compile": ("torch.compile", "#ef9a7a"),
    "ipex": ("IPEX", "#90b8d8"),
    "ours": ("nano_accel", "#0b6e4f"),
}


def _speed_ups(row: Mapping[str, Any]) -> dict[str, float | None]:
    """Of each tool that was asked for. None where it, or `plain`, has no figure."""
    found: dict[str, float | None] = {}
    plain = ratios.fastest(row, ratios.named("plain"))
    for tool in _TOOLS:
        if names := [n for n in row if n.split("-")[0] == tool and ratios.is_float32(n)]:
            ms = ratios.fastest(row, ratios.named(*names))
            found[tool] = plain / ms if plain and ms else None
    return found


def draw(record: Mapping[str, Any], path: Path) -> None:
    """A panel for each family. The guard has one only where none of the fourteen ran."""
    from matplotlib.figure import Figure

    rows = record["steps"]
    groups = [[name for name in names if name in rows] for names in suite.FAMILIES.values()]
    groups = [names for names in groups if names] or [list(rows)]
    figure = Figure(figsize=(9, 0.8 + 1.7 * len(groups)), layout="constrained")
    panels, bars = figure.subplots(len(groups), squeeze=False)[:, 0], {}
    for axes, names in zip(panels, groups, strict=True):
        for place, workload in enumerate(names):
            found = _speed_ups(rows[workload])
            for order, (tool, ratio) in enumerate(found.items()):
                (label, colour), width = _TOOLS[tool], 0.8 / len(found)
                middle = place - 0.4 + (order + 0.5) * width
                bars[label] = axes.bar(middle, ratio or 0, width, color=colour)
                axes.bar_label(bars[label], [f"{ratio:.1f}" if ratio else "none"], fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set(xticks=range(len(names)), xticklabels=names, yticks=[])
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    machine = f"{record['cpu']}, {record['plan']['cores']} cores"
    figure.suptitle(f"Times faster than plain PyTorch, in float32: {machine}", fontsize=11)
    columns = max(len(bars), 1)
    figure.legend(
        bars.values(), bars, loc="outside lower center", ncols=columns, frameon=False, fontsize=8
    )
    figure.savefig(path, dpi=110)
