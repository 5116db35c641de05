"""The stored results, the commands that fill them, and the pages that are made from them."""

import re
import shutil

import pytest

from benchmarks import ROOT
from benchmarks import __main__ as command
from benchmarks.jobs.groups import GROUPS, JOBS, TINY
from benchmarks.reports import chart, pages, ratios, store, summary
from benchmarks.timing import lineup, turns
from benchmarks.timing.result import Result


def test_the_readme_and_the_docs_are_true_to_one_machines_stored_results():
    texts = [(ROOT / page).read_text() for page in pages.PAGES]
    assert "<!-- results: headline -->" in texts[0]
    records = map(store.read, store.FOLDER.glob("*.json"))
    (record,) = (each for each in records if f"{each.machine} |" in texts[0])
    for text in texts:
        assert pages.rewritten(text, record) == text, "Run `python -m benchmarks publish`."


def row_of(**ms):
    return {
        name.replace("_", "-"): Result([each / 1e3], peak_mb=10 * each) for name, each in ms.items()
    }


@pytest.fixture
def record():
    """Ours takes 8 ms, and 2 on `bert`. JAX and bf16 are faster than any peer in float32."""
    made = store.Record("A CPU (model 1)", 2)
    for job in JOBS:
        row = row_of(plain=64, tuned=32, ipex=16, ddp_bf16=12, jax=2, ours_auto=4)
        row |= row_of(ours=2 if job == "bert" else 8) | {"ddp": Result(gap="it failed")}
        made.add(job, row, has_all_peers=True)
    return made


def test_the_headline_has_geometric_means_over_plain_and_the_best_peer(record):
    text = pages.rewritten("a\n<!-- results: headline -->\nold\n<!-- end -->\nb", record)
    assert "| 4 text workloads | 4.00 | 11.31 | 2.83 | 3.00 |" in text
    assert "| 9 small library jobs | 4.00 | 8.00 | 2.00 | 3.00 |" in text
    assert re.fullmatch(r"a\n<!-- results: headline -->\n(\|.*\n)+<!-- end -->\nb", text)


def test_a_group_with_a_failure_has_no_mean(record):
    record.jobs["gru"]["ours"] = Result(gap="it failed")
    means = ratios.means(ratios.HEADLINE["ours over plain"].by_job(record.jobs))
    assert GROUPS.keys() - means.keys() == {"small", "workloads"}


def test_publishing_names_the_best_peer_the_winners_and_every_failure(record, tmp_path):
    (tmp_path / "docs").mkdir()
    for page in pages.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    record.add("bert", row_of(plain=64, ipex=16, ours=2), has_all_peers=False)
    pages.publish(record, tmp_path)
    text = " ".join((tmp_path / "docs/performance.md").read_text().split())
    assert "| gpt2 | 64.0 | 16.0 ipex | 8.00 | 12.0 ddp | 4.00 | 0.12 |" in text
    assert "Jobs won in float32: `ipex` 18. Jobs won in either precision: `ddp-bf16` 18." in text
    assert f"`ddp` has no figure on {', '.join(JOBS)}: it failed." in text
    assert "Our speed-up over it is 0.25." in text
    chart.draw(record, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_each_cpu_model_has_its_own_file_which_show_reads(record, tmp_path, capsys):
    store.save(record, tmp_path)
    assert store.load(record.cpu, 2, tmp_path) == record
    assert store.load("A CPU (model 2)", 2, tmp_path).jobs == {}
    command.main(["show", str(tmp_path / "a-cpu-model-1-2-cores.json")])
    assert "| mean of text | 4.00 | 11.31 |" in " ".join(capsys.readouterr().out.split())


def test_a_cut_run_is_continued_and_a_later_one_has_only_the_winners(tmp_path, monkeypatch):
    asked = []

    def measure(jobs, names, plan):
        asked.append((jobs, {*names} & {"tuned", "ipex", "ddp"}))
        for job in jobs:
            if job == "dqn" and len(asked) == 1:
                raise KeyboardInterrupt
            winner = "ddp" if job == "dqn" else "ipex"
            yield job, row_of(**{name: 1 if name == winner else 2 for name in names})

    monkeypatch.setattr(turns, "measure", measure)
    folder = f"--folder={tmp_path}"
    with pytest.raises(KeyboardInterrupt):
        command.main(["run", "tiny", folder])
    with pytest.raises(SystemExit, match="has not done dqn, unrolled_cell"):
        command.main(["publish", folder])
    for words in (["--resume"], ["tiny"], ["dqn", "--all-peers"]):
        command.main(["run", *words, folder])
    everyone = {"tuned", "ipex", "ddp"}
    assert asked[1:] == [([*TINY[2:]], everyone), ([*TINY], {"ipex", "ddp"}), (["dqn"], everyone)]


@pytest.mark.slow
def test_a_real_run_stores_every_figure_and_all_train_alike(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lineup, "for_a_run", lambda *_: ["plain", "ddp", "ours"])
    command.main(["run", "dqn", "--rounds=1", f"--folder={tmp_path}"])
    record = store.read(*tmp_path.iterdir())
    row = record.jobs["dqn"]
    assert [(len(own.seconds), own.steps) for own in row.values()] == [(1, 1500)] * 3
    assert row["ours"].difference < 0.01
    assert row["ddp"].difference < 0.3  # its loss is of one rank's rows
    assert record.all_peers["dqn"].keys() == {"plain", "ddp"}
    assert summary.text(record.jobs).splitlines()[0].split() == (
        capsys.readouterr().out.splitlines()[2].split()
    )


@pytest.mark.parametrize(
    ("words", "named"),
    [("run --rounds 0", "--rounds"), ("quick tinny", "tinny"), ("run --also nobody", "nobody")],
)
def test_bad_settings_are_refused(words, named, capsys):
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert named in capsys.readouterr().err.splitlines()[-1]
