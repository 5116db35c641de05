import math
import subprocess
import sys
import types

import psutil
import pytest

from benchmarks import ROOT
from benchmarks.jobs import library
from benchmarks.jobs.groups import LIBRARY
from benchmarks.timing import lineup, memory, turns
from benchmarks.timing.result import Result, difference
from benchmarks.timing.team import Plan

# It stands in for the library jobs' Python: the same server, with a job that needs no library.
STAND_IN = """#!{python}
import json, os, pathlib, sys, types
sys.path.insert(0, os.getcwd())
from benchmarks.timing import serve

def train():
    cache = pathlib.Path(os.environ["XDG_CACHE_HOME"], "stand-in")
    with open({notes!r}, "a") as notes:
        print(json.loads(sys.argv[-1])[0], cache.exists(), file=notes)
    if json.loads(sys.argv[-1])[0] == "ours":
        cache.touch()
    return [2.0, 1.5 if "LD_PRELOAD" in os.environ else 1.0]

sys.modules["benchmarks.jobs.library.tabnet"] = types.SimpleNamespace(train=train)
serve.main(*json.loads(sys.argv[-1]))
"""


@pytest.mark.slow
def test_a_library_job_runs_cold_and_warm_with_no_network_and_is_compared_with_plain(tmp_path):
    if subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode:
        pytest.skip("network namespaces can't be made here")
    python, notes = tmp_path / ".venv-library/bin/python", tmp_path / "notes"
    python.parent.mkdir(parents=True)
    python.write_text(STAND_IN.format(python=sys.executable, notes=str(notes)))
    python.chmod(0o755)
    plan = Plan(2, environments=tmp_path, log=tmp_path / "log")
    ((_, row),) = turns.measure(["tabnet"], ["plain", "tuned", "ours", "compile"], plan)
    assert "a change to the loop" in row.pop("compile").gap
    differences = {name: own.difference for name, own in row.items()}
    assert differences == {"plain": 0, "tuned": 0.25, "ours": 0, "ours-cold": 0}
    assert {len(own.seconds) for own in row.values()} == {2}
    ours = [line for line in notes.read_text().splitlines() if "ours" in line]
    assert ours == ["ours False", "ours True"] * 2


def test_a_library_job_is_not_imported_where_there_is_a_network(monkeypatch):
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": types.SimpleNamespace(isup=True)})
    with pytest.raises(RuntimeError, match="eth0 is up"):
        library.load("tabnet")


def test_every_library_job_is_in_the_set():
    files = (ROOT / "benchmarks/jobs/library").glob("*.py")
    assert {file.stem for file in files if "\ndef train()" in file.read_text()} == {*LIBRARY}


@pytest.mark.parametrize(
    ("name", "why"), [("ipex", "make install-ipex"), ("compile", "the time limit of 0.01 s")]
)
def test_a_contender_that_is_missing_or_too_slow_leaves_a_gap_with_its_reason(tmp_path, name, why):
    plan = Plan(2, time_limit=0.01, environments=tmp_path, log=tmp_path / "log")
    ((_, row),) = turns.measure(["regression"], [name], plan)
    assert why in row[name].gap


def test_a_figure_is_the_mean_step_of_whole_epochs():
    result = Result([1, 1, 4], steps=100, first_seconds=5)
    assert (result.ms, result.spread, result.first_call_adds) == (20, 1.5, 3)


def test_a_difference_is_a_share_of_the_largest_value():
    assert difference([-4, 2], [-4, 1]) == 0.25
    assert difference([1], [1, 1]) == math.inf


def test_zentorch_counts_only_where_it_trains_as_inductor_does():
    losses = {"compile": [2, 1], "zentorch": [2, 1.5], "compile-bf16": [2, 1], "ddp": [9, 9]}
    assert turns.astray(losses | {"zentorch-bf16": [2, 1.01]}) == ["zentorch"]
    assert "compile" in lineup.for_a_run("tiny", {"zentorch"}, has_bf16=True)


def test_a_heat_has_no_more_processes_than_there_is_room_for():
    names = ["plain", "ours", "ddp", "tuned", "ipex"]
    assert turns.heats(names, 3.5, 2) == [["plain", "ours"], ["ddp", "tuned"], ["ipex"]]
    assert turns.heats(names[:2], 0.5, 2) == [["plain"], ["ours"]]


def test_every_peer_runs_until_the_winners_are_known():
    peers = {"tuned", "compile", "ipex", "zentorch", "ddp"}
    ours = {"ours", "ours-auto", "ours-bf16"}
    first = lineup.for_a_run("tiny", None, has_bf16=True)
    assert {*first} == {"plain", "jax", *ours, *peers, *(f"{name}-bf16" for name in peers)}
    later = lineup.for_a_run("workloads", {"ipex", "ddp-bf16"}, has_bf16=True)
    assert {*later} == {"plain", "ours-n", *ours, "ipex", "ddp-bf16"}


def test_emulated_bf16_is_left_out():
    assert [name for name in lineup.for_a_run("tiny", None, False) if "bf16" in name] == []


def test_memory_counts_children_and_shared_pages_once():
    script = """
import mmap, os, sys
shared = mmap.mmap(-1, 100 << 20)
is_child = os.fork() == 0
shared[:] = own = b"x" * len(shared)
os.write(1, b"ready\\n")
sys.stdin.read()
is_child or os.wait()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as family:
        assert family.stdout.readline() == family.stdout.readline() == b"ready\n"
        assert 300 <= memory.held_by([family.pid]) >> 20 < 350
