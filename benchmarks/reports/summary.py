"""Every figure of a run, for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from benchmarks.jobs.groups import GROUPS, SETS
from benchmarks.reports import ratios
from benchmarks.reports.markdown import number, of_columns, paragraphs
from benchmarks.timing.result import Result, Rows


def text(rows: Rows) -> str:
    own = ({job: rows[job] for job in jobs if job in rows} for jobs in SETS.values())
    return paragraphs(*(part for each in own for part in _of_one_set(each)))


def remarks(rows: Rows) -> Iterator[str]:
    """Each failure and each of our warnings, with the jobs that had it."""
    jobs: dict[tuple[str, str, str], list[str]] = {}
    for job, row in rows.items():
        for name, result in row.items():
            found = [("has no figure", result.gap)] if result.gap else []
            for verb, why in [*found, *(("warned", each) for each in result.warnings)]:
                jobs.setdefault((name, verb, why), []).append(job)
    for (name, verb, why), where in jobs.items():
        yield f"`{name}` {verb} on {', '.join(where)}: {why.rstrip('.')}."


def _by_contender(title: str, rows: Rows, cell: Callable[[Result], str | None]) -> str:
    columns: dict[str, dict[str, str]] = {}
    for job, row in rows.items():
        for name, result in row.items():
            if not result.gap and (shown := cell(result)):
                columns.setdefault(name, {})[job] = shown
    return of_columns(title, columns, rows)


def _ms(result: Result) -> str:
    return number(result.ms) + (f" ({result.spread:.0%})" if len(result.seconds) > 1 else "")


def _first_call(result: Result) -> str | None:
    return None if result.first_call_adds is None else f"{result.first_call_adds:z.1f}"


def _difference(result: Result) -> str | None:
    return None if result.difference is None else f"{result.difference:.0e}"


def _speed_ups(rows: Rows, comparisons: Mapping[str, ratios.Comparison]) -> str:
    columns = {}
    for label, comparison in comparisons.items():
        found = comparison.by_job(rows)
        found |= {f"mean of {group}": mean for group, mean in ratios.means(found).items()}
        columns[label] = {name: f"{ratio:.2f}" for name, ratio in found.items()}
    return of_columns("speed-up", columns, [*rows, *(f"mean of {group}" for group in GROUPS)])


def _of_one_set(rows: Rows) -> Iterator[str]:
    yield _by_contender("ms (spread)", rows, _ms)
    yield _by_contender("peak MB", rows, lambda result: f"{result.peak_mb:.0f}")
    yield _by_contender("s that a first call adds", rows, _first_call)
    yield _by_contender("losses' difference", rows, _difference)
    yield _speed_ups(rows, ratios.HEADLINE)
    yield _speed_ups(rows, ratios.FURTHER)
    yield "\n".join(remarks(rows))
