"""Turns the record, as it is saved in JSON, into tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from benchmarks import accuracy, ratios, suite
from benchmarks.markdown import table
from benchmarks.ratios import Rows

Record = Mapping[str, Any]


def text(record: Record) -> str:
    plan = record["plan"]
    head = (
        f"{record['cpu']}, {plan['cores']} cores, torch {record['torch']}\n"
        f"{plan['rounds']} epochs after a first call, of {plan['steps']} steps where a step is "
        f"long; ddp and every -n have {plan['processes']} processes"
    )
    tables = (each for part, show in _PARTS.items() if part in record for each in show(record))
    return "\n\n".join([head, *record["notes"], *tables])


def _columns(title: str, columns: Mapping[str, Mapping[str, str]], order: Iterable[str]) -> str:
    """Of the lines in `order`, those that some column has."""
    names = [name for name in order if any(name in column for column in columns.values())]
    lines = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return table([title, *columns], lines)


def _by_workload(title: str, rows: Rows, cell: Callable[[Any, Any], str]) -> str:
    """`cell` takes a contender's figures, and plain's."""
    columns: dict[str, dict[str, str]] = {}
    for workload, row in rows.items():
        for name, own in row.items():
            shown = "none" if "gap" in own else cell(own, row.get("plain", {}))
            columns.setdefault(name, {})[workload] = shown
    return _columns(title, columns, rows)


def _gaps(rows: Rows) -> Iterator[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for workload, row in rows.items():
        for name, own in row.items():
            if "gap" in own:
                places.setdefault((name, own["gap"]), []).append(workload)
    for (name, why), workloads in places.items():
        yield f"No figure for {name} on {', '.join(workloads)}: {why}."


def _peak(own: Mapping[str, float], plain: Mapping[str, float]) -> str:
    has_base = own is not plain and "peak_mb" in plain
    share = f" ({own['peak_mb'] / plain['peak_mb']:.2f})" if has_base else ""
    return f"{own['peak_mb']:.0f}{share}"


def _steps(record: Record) -> Iterator[str]:
    rows = record["steps"]
    yield _by_workload(
        "ms a step (spread)", rows, lambda r, _: f"{r['ms']:.4g} ({r['spread']:.0%})"
    )
    yield from _gaps(rows)
    yield _by_workload("peak MB (of plain's)", rows, _peak)
    cache = "an empty" if record["plan"]["empty_cache"] else "a kept"
    title = f"s that a first call adds, with {cache} tuning cache"
    yield _by_workload(title, rows, lambda own, _: f"{own['first_adds_s']:z.1f}")
    columns = {
        label: {name: f"{ratio:.2f}" for name, ratio in (each | ratios.means(each)).items()}
        for label, each in ratios.of(rows).items()
    }
    if columns:
        yield _columns("times faster", columns, rows)
    means = [*suite.FAMILIES, "fourteen", ratios.WORST, "guard"]
    if any(name in column for name in means for column in columns.values()):
        yield _columns("geometric means", columns, means)


def _limit(record: Record) -> Iterator[str]:
    gflop, peaks = record["limit"]["gflop"], record["limit"]["peak"]
    columns = {
        f"{dtype} at {peak:.0f} GFLOP/s": {
            n: f"{1e3 * each / peak:.4g}" for n, each in gflop.items()
        }
        for dtype, peak in peaks.items()
    }
    yield _columns("the limit, ms a step", columns, gflop)


def _call_cost(record: Record) -> Iterator[str]:
    lines = [
        [name, f"{cost['second_ms']:.1f}", f"{cost['later_ms']:.1f}"]
        for name, cost in record["call-cost"].items()
    ]
    yield table(["ms over plain, small function", "second call", "later calls"], lines)


def _exchange(record: Record) -> Iterator[str]:
    lines = [
        [
            _size(int(size)),
            f"{ms['ours']:.3g}",
            f"{ms['gloo']:.3g}",
            f"{ms['gloo'] / ms['ours']:.1f}",
        ]
        for size, ms in record["exchange"].items()
    ]
    yield table(["ms an all-reduce", "shared memory", "gloo", "times faster"], lines)


def _size(size: int) -> str:
    return f"{size >> 20} MB" if size >> 20 else f"{size >> 10} KB"


def _accuracy(record: Record) -> Iterator[str]:
    lines = [
        [name, *(f"{own[k]:.0f}" if k in own else "not reached" for k in ("goal_s", "goal_steps"))]
        + [f"{own['scores'][-1]:.2%} after {own['steps']}"]
        for name, own in record["accuracy"]["cnn"].items()
        if "scores" in own
    ]
    yield table([f"to {accuracy.GOAL:.0%} on Fashion-MNIST", "s", "steps", "at the end"], lines)
    yield from _gaps(record["accuracy"])


_PARTS: dict[str, Callable[[Record], Iterator[str]]] = {
    "steps": _steps,
    "limit": _limit,
    "call-cost": _call_cost,
    "exchange": _exchange,
    "accuracy": _accuracy,
}
