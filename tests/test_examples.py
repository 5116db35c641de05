"""Runs each example as a user would, with small settings."""

import copy
import gzip
import importlib
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from nano_accel import accelerate

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, words, *paths, fails=False):
    command = [sys.executable, EXAMPLES / name, *words.split(), *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stderr
    return done


def accuracy(output):
    return float(re.search(r"test accuracy ([\d.]+)%", output)[1])


def test_the_language_model_learns_the_same_plain_and_accelerated():
    output = run("language_model.py", "--steps 10").stdout
    plain, fast = ([*map(float, pair)] for pair in re.findall(r"loss (\S+) -> (\S+) in", output))
    assert plain[1] < plain[0] - 0.5
    assert fast == pytest.approx(plain, abs=1e-3)
    assert re.search("applied.*fused", output)


@pytest.mark.slow
def test_the_sweep_finds_the_same_in_each_way():
    found = re.findall(r"test accuracy ([\d.]+)%", run("sweep.py", "--epochs 1").stdout)
    assert [*map(float, found)] == pytest.approx([float(found[0])] * 3, abs=1)


@pytest.mark.slow
def test_the_recommender_learns_the_same_with_split_tables():
    done = run("recommender.py", "--users 501 --items 80 --steps 40")
    plain, split = map(float, re.findall(r"test accuracy ([\d.]+)%", done.stdout))
    assert plain > 90 and abs(split - plain) < 0.5
    assert re.search(r"users is split, at most \d+ of 501 rows", done.stdout)
    assert "44 calls shared" in done.stdout
    assert done.stdout.count(" is split") == 3 and "Warning" not in done.stderr


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Debian's Fashion-MNIST, or else idx files in which each class is one bright row."""
    folder = Path("/usr/share/datasets/fashion-mnist")
    if folder.is_dir():
        return folder
    folder, labels = tmp_path_factory.mktemp("images"), torch.arange(1500) % 10
    pixels = torch.zeros(1500, 28, 28, dtype=torch.uint8)
    pixels[torch.arange(1500), labels * 2] = 255
    for split in ("train", "t10k"):
        for name, data in (("images-idx3", pixels), ("labels-idx1", labels.byte())):
            sizes = b"".join(size.to_bytes(4) for size in data.shape)
            raw = bytes([0, 0, 8, data.dim()]) + sizes + data.numpy().tobytes()
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(raw))
    return folder


def test_the_demo_learns_the_same_plain_and_accelerated_and_says_so(images, tmp_path):
    pixels, labels = (
        gzip.decompress((images / f"train-{name}-ubyte.gz").read_bytes())[header:]
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    rows = ([*pixels[784 * n : 784 * (n + 1)], labels[n]] for n in range(640))
    text = "\n".join(",".join(map(str, row)) for row in rows)
    (tmp_path / "images.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    done = run("demo.py", "--epochs 2 --data", tmp_path / "images.csv.gz")
    found = re.findall(r"(\w+): [\d.]+ s, test accuracy ([\d.]+)%", done.stdout)
    assert [name for name, _ in found] == ["plain", "accelerated"] * 2
    percents = [float(percent) for _, percent in found]
    assert min(percents) > 50 and percents[1::2] == pytest.approx(percents[::2], abs=2)
    assert "plain: 100%" in done.stderr and "accelerated: 100%" in done.stderr
    assert re.search(r"(?s)times as fast.*applied", done.stdout) and "Warning" not in done.stderr


def test_the_demo_says_how_to_get_missing_data(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--data", str(tmp_path / "none")])
    with pytest.raises(SystemExit, match="make demo"):
        importlib.import_module("demo").main()


@pytest.mark.parametrize("flags", ["--plain", "--num-processes 2 --precision bf16"])
def test_the_cnn_learns_and_shows_its_progress_once(images, flags):
    done = run("fashion_mnist.py", f"{flags} --epochs 2 --limit 1500 --data", images)
    assert accuracy(done.stdout) > 60
    assert done.stdout.count("validation accuracy") == 2
    assert "epoch 2: 100%" in done.stderr
    assert ("2 processes" in done.stdout) == (flags != "--plain")


def test_the_cnn_says_how_to_get_missing_data(tmp_path):
    error = run("fashion_mnist.py", "--data", tmp_path, fails=True).stderr
    assert "apt install dataset-fashion-mnist" in error
    assert "Traceback" not in error


@pytest.mark.slow
def test_a_pretrained_text_model_is_fine_tuned():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilbert-base-uncased")
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    output = run("finetune_text.py", "--lines 40").stdout
    assert "step 2/2: loss 0." in output
    assert re.search("applied.*fused", output)
    assert "test accuracy" in output


def test_the_notebook_trains_and_shows_its_report_as_a_table():
    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    nbclient.execute(notebook, timeout=120)
    training, scoring = ("".join(o.get("text", "") for o in cell.outputs) for cell in cells[1:3])
    assert training.count("epoch 4: loss") == 1
    assert float(re.search(r"accuracy ([\d.]+)%", scoring)[1]) > 90
    table = cells[-1].outputs[-1].data["text/html"]
    assert table.startswith("<table>")
    assert "2 processes" in table


class Repeated:
    """A loader's batches. Each step is repeated in plain from the same weights, and compared."""

    def __init__(self, loader, model):
        self.loader, self.model, self.errors = loader, model, []

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        twin = copy.deepcopy(self.model)
        for images, labels in self.loader:
            twin.load_state_dict(self.model.state_dict())
            loss = F.cross_entropy(twin(images), labels, label_smoothing=0.1)
            expected = torch.autograd.grad(loss, [*twin.parameters()])
            yield images, labels
            pairs = zip(self.model.parameters(), expected, strict=True)
            self.errors.append(max(float((p.grad - g).norm() / g.norm()) for p, g in pairs))


@pytest.mark.parametrize("limit", [2200, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_fashion_mnist_on_an_odd_batch_has_plains_gradients_at_every_step(
    images, limit, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("fashion_mnist")
    torch.manual_seed(0)
    model, data = example.network(), example.load(images, "train", limit)
    batches = Repeated(DataLoader(data, 71, shuffle=True, drop_last=True), model)
    fast = accelerate(example.train, num_processes=2, disable="tuning")
    fast(model, batches, [data[:71]], 1)
    assert fast.report.models["Sequential"].shared == len(batches) + 1
    errors = torch.tensor(batches.errors)
    assert len(errors) == len(batches)
    assert errors.median() < 1e-4
    # A ReLU's input that rounds to the other side of 0 changes one sample's part.
    assert errors.max() < 0.05
