"""The stored results: one file for each CPU model and number of cores."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.contenders.catalog import PEERS
from benchmarks.timing.result import Result, Row, Rows

FOLDER = ROOT / "benchmarks" / "results"


@dataclasses.dataclass
class Record:
    cpu: str
    cores: int
    unfinished: list[str] = dataclasses.field(default_factory=list)  # jobs that a cut run left
    jobs: Rows = dataclasses.field(default_factory=dict)  # each from its latest run
    all_peers: Rows = dataclasses.field(default_factory=dict)  # from its latest with every peer

    @property
    def machine(self) -> str:
        return f"{self.cpu}, {self.cores} cores"

    def path(self, folder: Path) -> Path:
        return folder / f"{'-'.join(re.findall('[a-z0-9]+', self.machine.lower()))}.json"

    def add(self, job: str, row: Row, has_all_peers: bool) -> None:
        self.jobs[job] = row
        if has_all_peers:
            self.all_peers[job] = {name: own for name, own in row.items() if name in PEERS}
        self.unfinished = [name for name in self.unfinished if name != job]


def read(path: Path) -> Record:
    fields = json.loads(path.read_text())
    for key in ("jobs", "all_peers"):
        for row in fields[key].values():
            row |= {name: Result(**own) for name, own in row.items()}
    return Record(**fields)


def load(cpu: str, cores: int, folder: Path) -> Record:
    """An empty record if this machine has none yet."""
    empty = Record(cpu, cores)
    return read(empty.path(folder)) if empty.path(folder).exists() else empty


def save(record: Record, folder: Path) -> None:
    """A run that is cut meanwhile leaves the old file whole."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = record.path(folder).with_suffix(".draft")
    draft.write_text(_as_json(vars(record)) + "\n")
    draft.replace(record.path(folder))


def _as_json(value: Any, indent: str = "") -> str:
    """With one line for each result, so that a change can be read."""
    if isinstance(value, Result):
        given = {key: own for key, own in vars(value).items() if own != getattr(Result(), key)}
        return json.dumps(json.loads(json.dumps(given), parse_float=_rounded))
    if not (value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + " "
    lines = (f"{inner}{json.dumps(key)}: {_as_json(own, inner)}" for key, own in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _rounded(number: str) -> float:
    return float(f"{float(number):.5g}")
