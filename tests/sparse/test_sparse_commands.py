import re
import runpy
from pathlib import Path

import pytest

from benchmarks.studies import sparsity

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)


def test_the_example_trains_with_each_algorithm_and_plots_it(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plot.svg"
    words = f"--sparsities 0.5 --epochs 2 --limit 1280 --plot {plot}"
    monkeypatch.setattr("sys.argv", ["sparse_training.py", *words.split()])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "sparse_training.py"), run_name="__main__")
    found = dict(re.findall(r"(\w+) +at .* accuracy ([\d.]+)%", capsys.readouterr().out))
    assert [*found] == ["dense", "Static", "GMP", "SET", "RigL"]
    assert all(float(found[name]) > 30 and name in plot.read_text() for name in found)


@pytest.mark.slow
def test_the_benchmark_gives_every_figure(monkeypatch, capsys):
    monkeypatch.setattr(sparsity, "_INFERENCE_BATCHES", (256,))
    sparsity.main(["--workloads", "mlp", "--rounds", "1", "--steps", "1", "--sparsities", "0.9"])
    rows = [line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if "mlp" in line]
    assert [*map(len, rows)] == [2, 2, 3]
    assert all(float(cell) > 0 for row in rows for cell in row)
