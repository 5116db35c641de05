"""Turns the record, as it is saved in JSON, into tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks import accuracy, ratios
from benchmarks.markdown import table
from benchmarks.ratios import Rows

Record = Mapping[str, Any]


def text(record: Record) -> str:
    plan = record["plan"]
    head = (
        f"{record['cpu']}, {plan['cores']} cores, torch {record['torch']}\n"
        f"{plan['rounds']} rounds of {plan['steps']} steps after {plan['warm_up']} to warm up; "
        f"ddp and every -n have {plan['processes']} processes"
    )
    tables = (each for part, show in _PARTS.items() if part in record for each in show(record))
    return "\n\n".join([head, *record["notes"], *tables])


def _by_contender(title: str, rows: Rows, cell: Callable[[Any], str]) -> str:
    def shown(own: Mapping[str, Any] | None) -> str:
        return "" if own is None else "none" if "gap" in own else cell(own)

    names = dict.fromkeys(name for row in rows.values() for name in row)
    return table([title, *rows], [[n, *(shown(r.get(n)) for r in rows.values())] for n in names])


def _gaps(rows: Rows) -> Iterator[str]:
    gaps = ((n, own["gap"]) for row in rows.values() for n, own in row.items() if "gap" in own)
    return (f"No figure for {name}: {why}." for name, why in dict.fromkeys(gaps))


def _steps(rows: Rows) -> Iterator[str]:
    yield _by_contender("ms a step (spread)", rows, lambda r: f"{r['ms']:.4g} ({r['spread']:.0%})")
    yield from _gaps(rows)
    if found := ratios.of(rows):
        columns = list(dict.fromkeys([*rows, *(name for each in found.values() for name in each)]))
        lines = [
            [label, *(f"{each[column]:.2f}" if column in each else "" for column in columns)]
            for label, each in found.items()
        ]
        yield table(["times faster", *columns], lines)


def _limit(record: Record) -> Iterator[str]:
    gflop, peaks = record["limit"]["gflop"], record["limit"]["peak"]
    lines = [
        [f"{dtype} at {peak:.0f} GFLOP/s", *(f"{1e3 * each / peak:.1f}" for each in gflop.values())]
        for dtype, peak in peaks.items()
    ]
    yield table(["the limit, ms a step", *gflop], lines)


def _first_call(record: Record) -> Iterator[str]:
    rows = record["first-call"]
    yield _by_contender("s for a first call", rows, lambda r: f"{r['seconds']:.1f}")
    yield _by_contender("peak MB, all processes", rows, lambda r: f"{r['peak_mb']:.0f}")
    yield from _gaps(rows)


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
    "steps": lambda record: _steps(record["steps"]),
    "limit": _limit,
    "kinds": lambda record: _steps(record["kinds"]),
    "large": lambda record: _steps(record["large"]),
    "tiny": lambda record: _steps(record["tiny"]),
    "first-call": _first_call,
    "call-cost": _call_cost,
    "exchange": _exchange,
    "accuracy": _accuracy,
}
