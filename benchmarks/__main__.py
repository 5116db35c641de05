"""Times nano_accel beside plain PyTorch and its peers. docs/performance.md has the method."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import ROOT
from benchmarks.contenders.catalog import CONTENDERS
from benchmarks.jobs import groups
from benchmarks.profile import report
from benchmarks.reports import chart, pages, ratios, store, summary
from benchmarks.reports.store import Record
from benchmarks.timing import lineup, turns
from benchmarks.timing.result import Rows
from benchmarks.timing.team import Gap, Plan
from nano_accel.system import cpus

# The profiler sees neither other processes nor Inductor's kernels.
_PROFILED = ("ours", "ours-auto", "ours-bf16", "plain", "tuned", "tuned-bf16")


def _cores() -> int:
    return len(cpus.assign(1, None)[0])


def _plan(given: argparse.Namespace) -> Plan:
    names = (field.name for field in dataclasses.fields(Plan))
    return Plan(_cores(), **{name: getattr(given, name) for name in names if name in given})


def _by_set(jobs: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    for name, members in groups.SETS.items():
        if own := [job for job in jobs if job in members]:
            yield name, own


def _stored(given: argparse.Namespace) -> Record:
    if given.file and not given.file.is_file():
        raise SystemExit(f"There is no file {given.file}.")
    record = (
        store.read(given.file) if given.file else store.load(cpus.name(), _cores(), given.folder)
    )
    if not record.jobs:
        raise SystemExit(f"Nothing is stored for {record.machine}. Name a file, or use `run`.")
    return record


def _print(machine: str, rows: Rows) -> None:
    print(f"{machine}\n\n{summary.text(rows)}")


def run(given: argparse.Namespace) -> None:
    """Time the jobs, and store each one's results as it ends."""
    record, jobs = store.load(cpus.name(), _cores(), given.folder), groups.expand(given.jobs)
    if given.resume:
        jobs = [job for job in jobs if job in record.unfinished]
    record.unfinished = groups.expand([*record.unfinished, *jobs])
    store.save(record, given.folder)
    for name, own in _by_set(jobs):
        known = {job: row for job, row in record.all_peers.items() if job in groups.SETS[name]}
        has_all_peers = given.all_peers or not known.keys() >= {*own}
        winners = None if has_all_peers else ratios.winners(known)
        usual = lineup.for_a_run(name, winners, cpus.has_native(torch.bfloat16))
        for job, row in turns.measure(own, [*dict.fromkeys(usual + given.also)], _plan(given)):
            record.add(job, row, has_all_peers)
            store.save(record, given.folder)
    _print(record.machine, {job: record.jobs[job] for job in jobs})


def quick(given: argparse.Namespace) -> None:
    """Time one round beside PyTorch tuned by hand, and store nothing."""
    rows: Rows = {}
    for name, own in _by_set(groups.expand(given.jobs)):
        names = [*dict.fromkeys(given.contenders or lineup.for_a_quick_reading(name))]
        rows |= turns.measure(own, names, _plan(given))
    _print(cpus.name(), rows)


def profile(given: argparse.Namespace) -> None:
    """Say where each job's time goes."""
    print(cpus.name())
    for job in groups.expand(given.jobs):
        try:
            print(f"\n{report.of(job, given.contender, _plan(given), given.top)}", flush=True)
        except Gap as gap:
            raise SystemExit(f"{job} has no profile: {gap}. See {Plan.log}.") from None


def show(given: argparse.Namespace) -> None:
    """Print every stored figure."""
    record = _stored(given)
    _print(record.machine, record.jobs)


def publish(given: argparse.Namespace) -> None:
    """Rewrite the tables of the README and the docs, and the chart."""
    record = _stored(given)
    if record.unfinished:
        raise SystemExit(f"A run has not done {', '.join(record.unfinished)}. Use `run --resume`.")
    pages.publish(record, ROOT)
    chart.draw(record, ROOT / "docs" / "speed.png")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _job(text: str) -> str:
    if text not in (names := (*groups.GROUPS, *groups.JOBS)):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(names)}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands, adders = parser.add_subparsers(required=True), {}
    for command in (run, quick, profile, show, publish):
        own = commands.add_parser(command.__name__, help=command.__doc__)
        own.set_defaults(command=command)
        adders[command] = own.add_argument

    def add(to: Sequence[Any], name: str, help: str, **settings: Any) -> None:
        for command in to:
            adders[command](
                name, help=help + "; default: %(default)s" * ("default" in settings), **settings
            )

    jobs = f"jobs, or groups of {', '.join(groups.GROUPS)}"
    names: Any = {"nargs": "+", "choices": CONTENDERS, "metavar": "NAME"}
    add([run], "jobs", jobs, nargs="*", type=_job, default=[*groups.SETS])
    add([quick, profile], "jobs", jobs, nargs="+", type=_job)
    add([run], "--resume", "only the jobs that a cut run left", action="store_true")
    add([run], "--all-peers", "not only those that have won somewhere", action="store_true")
    add([run], "--also", "further contenders, of %(choices)s", default=[], **names)
    add([quick], "--contenders", "in place of the usual, of %(choices)s", **names)
    add([profile], "--contender", "whom to profile", choices=_PROFILED, default="ours")
    add([profile], "--top", "operators to show", type=_count, default=15)
    add([run], "--rounds", "timed calls", type=_count, default=Plan.rounds)
    add([quick], "--rounds", "timed calls", type=_count, default=1)
    add([quick, profile], "--steps", "of a large workload", type=_count, default=Plan.steps)
    add([run, quick], "--processes", "of ddp and ours-n", type=_count, default=Plan.processes)
    add([run, quick, profile], "--time-limit", "s for a call", type=_count, default=Plan.time_limit)
    add([run, show, publish], "--folder", "of the stored results", type=Path, default=store.FOLDER)
    add([show, publish], "file", "another machine's stored results", nargs="?", type=Path)
    return parser


def main(words: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(words)
    given.command(given)


if __name__ == "__main__":
    main()
