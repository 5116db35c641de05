"""Writes the stored results into the README and the docs, after each `<!-- results: -->` mark."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from benchmarks.contenders.catalog import PEERS
from benchmarks.jobs.groups import LIBRARY, TINY, WORKLOADS
from benchmarks.reports import ratios, summary
from benchmarks.reports.markdown import number, of_columns, paragraphs
from benchmarks.reports.store import Record
from benchmarks.timing.result import Row

PAGES = ("README.md", "docs/performance.md", "docs/libraries.md")
_SECTION = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TITLES = {
    "tiny": "4 tiny loops",
    "text": "4 text workloads",
    "vision": "5 vision workloads",
    "large": "text and vision",
    "small": "5 small workloads",
    "library-small": "9 small library jobs",
    "library-large": "7 large library jobs",
}

# Gives a job's cell in one column, or None to leave it empty.
Cell = Callable[[Row], str | None]


def rewritten(text: str, record: Record) -> str:
    return _SECTION.sub(lambda mark: f"{mark[1]}{_SECTIONS[mark[2]](record)}\n{mark[3]}", text)


def publish(record: Record, root: Path) -> None:
    for page in PAGES:
        (root / page).write_text(rewritten((root / page).read_text(), record))


def _headline(record: Record) -> str:
    columns = {}
    for label, comparison in ratios.HEADLINE.items():
        means = ratios.means(comparison.by_job(record.jobs))
        columns[label] = {_TITLES[group]: f"{means[group]:.2f}" for group in _TITLES.keys() & means}
    return of_columns(f"speed-up on {record.machine}", columns, _TITLES.values(), padded=False)


def _time(name: str, unit_ms: float = 1) -> Cell:
    def cell(row: Row) -> str | None:
        if name not in row:
            return None
        return "failed" if row[name].gap else number(row[name].ms / unit_ms)

    return cell


def _best(peers: Collection[str]) -> Cell:
    def cell(row: Row) -> str | None:
        name = ratios.fastest(row, peers)
        return name and f"{number(row[name].ms)} {name.removesuffix('-bf16')}"

    return cell


def _memory(row: Row) -> str | None:
    if any(name not in row or row[name].gap for name in ("ours", "plain")):
        return None
    return f"{row['ours'].peak_mb / row['plain'].peak_mb:.2f}"


def _first_call(row: Row) -> str | None:
    seconds = row["ours"].first_call_adds if "ours" in row else None
    return None if seconds is None else f"{seconds:z.1f}"


def _difference(*names: str) -> Cell:
    def cell(row: Row) -> str | None:
        found = [own for n in names if n in row and (own := row[n].difference) is not None]
        return (f"{max(found):.0e}" if max(found) else "0") if found else None

    return cell


def _table(title: str, record: Record, jobs: Iterable[str], cells: Mapping[str, Cell]) -> str:
    rows = {job: record.jobs[job] for job in jobs if job in record.jobs}
    columns = {
        head: {job: shown for job, row in rows.items() if (shown := cell(row))}
        for head, cell in cells.items()
    }
    return of_columns(title, columns, rows, padded=False)


def _steps(record: Record) -> str:
    cells = {
        "plain": _time("plain"),
        "best peer": _best(ratios.FLOAT32_PEERS),
        "ours": _time("ours"),
        "best bf16 peer": _best(PEERS.keys() - ratios.FLOAT32_PEERS),
        '`"auto"`': _time("ours-auto"),
        '`"bf16"`': _time("ours-bf16"),
        "2 processes": _time("ours-n"),
        "our peak memory, of plain's": _memory,
        "s that our first call adds": _first_call,
    }
    return _table("ms a step", record, (*TINY, *WORKLOADS), cells)


def _gain(own: str, other: str) -> Cell:
    def cell(row: Row) -> str | None:
        ratio = ratios.Comparison([own], [other]).on(row)
        return f"{ratio:.2f}" if ratio else None

    return cell


def _library(record: Record) -> str:
    cells = {
        "plain's seconds": _time("plain", 1000),
        "first run, over plain": _gain("ours-cold", "plain"),
        "later runs, over plain": _gain("ours", "plain"),
        "later runs, over `tuned`": _gain("ours", "tuned"),
        "peak memory, of plain's": _memory,
        "our difference": _difference("ours", "ours-cold"),
        "`tuned`'s": _difference("tuned"),
    }
    return _table("job", record, LIBRARY, cells)


def _jax(record: Record) -> str:
    times = {job: cell for job in TINY if (cell := _time("jax")(record.jobs.get(job, {})))}
    mean = ratios.means(ratios.OVER_JAX.by_job(record.jobs)).get("tiny")
    listed = ", ".join(f"{job} {ms}" for job, ms in times.items())
    return _wrapped(f"In ms a step: {listed}. Our speed-up over it is {mean:.2f}.") if mean else ""


def _peers(record: Record) -> str:
    """Who won, of all the peers, and who has no figure."""
    rows = {job: row for job, row in record.all_peers.items() if job not in LIBRARY}
    sentences = []
    for precision, peers in (("float32", ratios.FLOAT32_PEERS), ("either precision", PEERS)):
        wins = collections.Counter(ratios.fastest(row, peers) for row in rows.values())
        listed = ", ".join(f"`{name}` {count}" for name, count in wins.most_common() if name)
        sentences += [f"Jobs won in {precision}: {listed}."] if listed else []
    everyone = {job: record.all_peers.get(job, {}) | row for job, row in record.jobs.items()}
    remarks = (_wrapped(f"- {each}", "  ") for each in summary.remarks(everyone))
    return paragraphs(_wrapped(" ".join(sentences)), "\n".join(remarks))


def _machine(record: Record) -> str:
    versions = {row["plain"].torch for row in record.jobs.values() if "plain" in row} - {""}
    return f"Measured on {record.machine}, with torch {' and '.join(sorted(versions))}."


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 105, subsequent_indent=indent, break_on_hyphens=False)


_SECTIONS: dict[str, Callable[[Record], str]] = {
    "headline": _headline,
    "machine": _machine,
    "steps": _steps,
    "jax": _jax,
    "library": _library,
    "peers": _peers,
}
