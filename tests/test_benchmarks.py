import json
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import __main__ as command
from benchmarks import contenders, limit, measure, memory, operators, peers, ratios, summary
from benchmarks.team import Plan
from nano_accel.ops import catalog


@pytest.mark.slow
def test_a_short_run_gives_every_figure_and_all_train_alike(tmp_path, capsys):
    path, picture = tmp_path / "figures.json", tmp_path / "chart.png"
    words = "--workloads embedding --contenders plain ddp ours-n --rounds 1 --steps 1 --warm-up 1"
    command.main([*words.split(), "--parts", "steps", f"--json={path}", f"--chart={picture}"])
    record, text = json.loads(path.read_text()), capsys.readouterr().out
    row = record["steps"]["embedding"]
    for name, own in row.items():
        assert list(map(len, own["step_ms"])) == [2]
        error = 0.1 if name == "ddp" else 1e-4  # its loss is of one rank's rows
        assert own["loss"] == pytest.approx(row["plain"]["loss"], rel=error)
    assert summary.text(record) in text
    assert record["cpu"] in text
    assert "ours-n against ddp" in text
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_contender_that_is_missing_leaves_a_gap_with_its_reason(tmp_path):
    plan = Plan(rounds=1, steps=1, warm_up=1, processes=2, cores=2, ipex_python=tmp_path / "none")
    ((_, row),) = measure.interleaved(["tiny"], ["ipex-1"], plan)
    assert "make install-ipex" in row["ipex-1"]["gap"]


def test_ratios_take_each_sides_best_and_have_means_with_and_without_embedding():
    def row(peer):
        times = {"plain": 32, "ipex-1": peer, "ours-1": 2, "ours-n": 1}
        return {name: {"ms": ms} for name, ms in times.items()} | {"ddp": {"gap": "it failed"}}

    found = ratios.of({"mlp": row(1), "cnn": row(4), "embedding": row(16)})
    assert [*found["our best against the best peer"].values()] == pytest.approx([1, 4, 16, 4, 2])
    assert found["ours-1 against plain"][ratios.MEAN] == pytest.approx(16)
    assert "ours-n against ddp" not in found


def test_a_figure_is_the_median_of_the_rounds_medians():
    found = measure.figures([[9, 9, 500], [10, 10, 10], [1, 12, 12]])
    assert (found["ms"], found["spread"]) == (10, 0.3)


def test_the_limit_counts_a_layers_products_forward_and_backward():
    model, x = torch.nn.Linear(8, 4), torch.randn(16, 8, requires_grad=True)
    assert limit.step_flops(model, x, torch.zeros(16).long()) == 3 * 2 * 16 * 8 * 4


@pytest.mark.parametrize(
    ("asked", "native", "note"),
    [
        (None, True, ""),
        (None, False, "left out"),
        (["plain-bf16"], False, "is emulated"),
        (["plain"], False, ""),
    ],
)
def test_emulated_bf16_runs_only_by_name_and_the_output_says_so(asked, native, note):
    assert ("plain-bf16" in contenders.usual(native)) == native
    assert [note in each for each in command.notes(asked, native)] == ([True] if note else [])


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp_ranks_load_each_sample_once_and_keep_the_global_batch(ranks):
    shares = []
    for rank in range(ranks):
        torch.manual_seed(0)
        shares.append(list(peers.share_of(DataLoader(range(24), 8, True), rank, ranks)))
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


@pytest.mark.usefixtures("kernels")
def test_every_operator_has_a_benchmark_that_reaches_our_kernels(capsys):
    assert {*operators.CASES} == {operator.name for operator in catalog.operators()}
    for operator in catalog.operators():
        for make in operators.CASES[operator.name].values():
            assert operator.candidates(*make()).native
    operators.main(["dropout"])
    assert "| dropout: 2048x256" in capsys.readouterr().out
