import json
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import __main__ as command
from benchmarks import contenders, measure, memory, summary
from benchmarks.measure import Plan, Result


def test_a_short_run_gives_every_figure_and_all_train_alike(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # spinning threads crawl on a busy machine
    path = tmp_path / "figures.json"
    words = "--workloads embedding --contenders plain ddp ours-1 ours-n --rounds 1 --steps 2"
    command.main([*words.split(), "--warm-up", "1", "--json", str(path)])
    record, text = json.loads(path.read_text()), capsys.readouterr().out
    results = record["results"]["embedding"]
    for name, result in results.items():
        assert list(map(len, result["step_ms"])) == [2]
        assert min(result["ms"], result["startup_s"], result["peak_mb"]) > 0
        error = 0.1 if name == "ddp" else 1e-4  # its loss is of one rank's rows
        assert result["last_loss"] == pytest.approx(results["plain"]["last_loss"], rel=error)
    assert list(record["call_cost"]) == ["ours-1", "ours-n"]
    assert record["cpu"] in text
    assert "ours-n against ddp" in text


def test_a_contender_that_fails_ends_the_run():
    plan = Plan(rounds=1, steps=1, warm_up=1, processes=2, cores=2)
    with pytest.raises(RuntimeError, match="ddp stopped early"):
        measure.measure("no such workload", ["ddp"], plan)


def test_ratios_have_geometric_means_with_and_without_embedding():
    def row(plain):
        return {"plain": Result(0, 0, [[plain]]), "ours-1": Result(0, 0, [[1]])}

    (ratios,) = summary.ratios({"mlp": row(1), "cnn": row(4), "embedding": row(16)}).values()
    assert list(ratios.values()) == pytest.approx([1, 4, 16, 4, 2])


def test_a_figure_is_the_median_of_the_rounds_medians():
    result = Result(0, 0, [[9, 9, 500], [10, 10, 10], [1, 12, 12]])
    assert (result.ms, result.spread) == (10, 0.3)


@pytest.mark.parametrize(
    ("asked", "native", "runs_bf16", "note"),
    [
        (None, True, True, ""),
        (None, False, False, "left out"),
        (["plain-bf16"], False, True, "is emulated"),
        (["plain"], False, False, ""),
    ],
)
def test_emulated_bf16_runs_only_by_name_and_the_output_says_so(asked, native, runs_bf16, note):
    names, notes = command.choose(asked, native)
    assert ("plain-bf16" in names) == runs_bf16
    assert [note in each for each in notes] == ([True] if note else [])


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp_ranks_load_each_sample_once_and_keep_the_global_batch(ranks):
    shares = []
    for rank in range(ranks):
        torch.manual_seed(0)
        shares.append(list(contenders.share_of(DataLoader(range(24), 8, True), rank, ranks)))
    batches = [torch.cat(parts) for parts in zip(*shares, strict=True)]
    assert list(map(len, batches)) == [8, 8, 8]
    assert sorted(torch.cat(batches).tolist()) == list(range(24))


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


@pytest.mark.parametrize("words", ["--rounds 0", "--processes 17", "--contenders nobody"])
def test_bad_settings_are_refused(words, capsys):
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert words.split()[0] in capsys.readouterr().err.splitlines()[-1]
