import json
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import __main__ as command
from benchmarks import (
    contenders,
    limit,
    measure,
    memory,
    operators,
    peers,
    profile,
    ratios,
    suite,
    summary,
)
from benchmarks.team import Plan
from nano_accel import accelerate
from nano_accel.ops import catalog


@pytest.mark.slow
def test_a_short_run_gives_every_figure_and_all_train_alike(tmp_path, capsys):
    path, picture = tmp_path / "figures.json", tmp_path / "chart.png"
    words = "--workloads embedding --contenders plain ddp ours-n --rounds 1 --steps 1"
    command.main([*words.split(), f"--json={path}", f"--chart={picture}"])
    record, text = json.loads(path.read_text()), capsys.readouterr().out
    row = record["steps"]["embedding"]
    for name, own in row.items():
        assert own["ms"] == pytest.approx(own["epoch_s"][0] / own["steps"] * 1e3)
        error = 0.1 if name == "ddp" else 1e-4  # its loss is of one rank's rows
        assert own["loss"] == pytest.approx(row["plain"]["loss"], rel=error)
    assert summary.text(record) in text
    assert record["cpu"] in text
    assert "ours-n against ddp" in text
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "why"), [("ipex-1", "make install-ipex"), ("compile-1", "the time limit of 0.01 s")]
)
def test_a_contender_that_is_missing_or_too_slow_leaves_a_gap_with_its_reason(tmp_path, name, why):
    plan = Plan(1, 1, 2, 2, time_limit=0.01, ipex_python=tmp_path / "none")
    ((_, row),) = measure.interleaved(["mlp"], [name], plan)
    assert why in row[name]["gap"]


def made_up_rows():
    """Ours is 2, 4 and 8 times as fast as plain by family, and a peer is level with it on text."""
    rows = {}
    for names, ours in zip(suite.FAMILIES.values(), (16, 8, 4), strict=True):
        times = {"plain": 32, "tuned": 16, "plain-bf16": 1, "ours-1": ours}
        row = {
            name: {"ms": ms, "spread": 0, "first_adds_s": 3, "peak_mb": 10 * ms}
            for name, ms in times.items()
        }
        rows |= dict.fromkeys(names, row | {"ddp": {"gap": "it failed"}})
    return rows


def test_means_are_by_family_and_against_the_best_peer_in_float32():
    found = ratios.of(made_up_rows())
    expected = {"text": 2, "vision": 4, "small": 8, "fourteen": 2 ** (29 / 14), ratios.WORST: 2}
    assert ratios.means(found["ours-1 against plain"]) == pytest.approx(expected)
    assert ratios.means(found["ours-1 against the best peer"])["text"] == pytest.approx(1)
    assert "ours-n against ddp" not in found


def test_a_group_with_a_failure_has_no_mean():
    rows = made_up_rows()
    rows["gru"] = rows["gru"] | {"ours-1": {"gap": "it failed"}}
    assert ratios.means(ratios.of(rows)["ours-1 against plain"]).keys() == {"text", "vision"}


def test_the_tables_are_made_from_a_saved_file(tmp_path, capsys):
    plan, path = vars(Plan(1, 1, 2, 2)), tmp_path / "saved.json"
    record = {"cpu": "a CPU", "torch": "2", "plan": plan, "notes": [], "steps": made_up_rows()}
    path.write_text(json.dumps(record))
    command.main(["--show", str(path)])
    text = " ".join(capsys.readouterr().out.split())
    assert "| fourteen | 4.20 | 2.10 | 2.00 |" in text
    assert "| bert | 320 | 160 (0.50) |" in text
    assert f"No figure for ddp on {', '.join(suite.FOURTEEN)}: it failed." in text


def test_a_figure_is_the_mean_step_of_whole_epochs():
    found = measure.figures(first_s=5, epoch_s=[1, 1, 4], steps=100)
    assert found == {"ms": 20, "spread": 1.5, "first_adds_s": 3}


def test_the_limit_counts_a_layers_products_forward_and_backward():
    model, x = torch.nn.Linear(8, 4), torch.randn(16, 8, requires_grad=True)
    assert limit.step_flops(model, (x, torch.zeros(16).long())) == 3 * 2 * 16 * 8 * 4


def small_workload(*layers):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4096, 2))
    batches = [(torch.randn(8, 4, 32, 32), torch.randint(2, (8,))) for _ in range(2)]
    return suite.Workload(model, torch.optim.AdamW(model.parameters()), batches)


def test_tuning_by_hand_fuses_the_optimizer_and_keeps_the_losses():
    def epoch(peer):
        torch.manual_seed(0)
        workload = small_workload(torch.nn.Conv2d(4, 4, 3, padding=1))
        return peer(peers.Place(False, 1, 0, ""), workload._replace(train=train))()

    def train(model, optimizer, loader):
        return optimizer.defaults["fused"], suite.Workload(model, optimizer, loader).epoch()

    (_, plain), (is_fused, tuned) = epoch(peers.plain), epoch(peers.tuned)
    assert is_fused
    assert tuned["losses"] == pytest.approx(plain["losses"], rel=1e-4)


@pytest.mark.usefixtures("kernels")
def test_the_profile_names_our_kernels_and_pytorchs_operators():
    workload = small_workload(torch.nn.Dropout())
    ms, costs = profile.measure(workload._replace(train=accelerate(workload.train)))
    assert {name.partition("::")[0] for name, *_ in costs} >= {"native", "aten"}
    assert "left for Python" in profile.text(ms, costs, 3).splitlines()[-1]


@pytest.mark.parametrize(
    ("asked", "native", "note"),
    [
        (["all"], True, ""),
        (["all"], False, "left out"),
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


def test_ranks_share_ready_batches_only_if_they_are_made_of_rows():
    (batch,) = peers.share_of([{"x": torch.arange(4)}], 1, 2)
    assert batch["x"].tolist() == [1, 3]
    with pytest.raises(ValueError, match="not made of rows"):
        peers.share_of([{"x": torch.ones(4), "edges": torch.ones(2, 9)}], 1, 2)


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


@pytest.mark.parametrize("words", ["--rounds 0", "--show nothing.json", "--contenders nobody"])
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
