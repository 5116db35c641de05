import io
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nano_accel import NanoAccelError
from tests.runner import runs

ROOT = Path(__file__).parents[2]


def train(**keys):
    run = runs.build()
    return runs.runner(run, **keys).train_and_eval(run.loader, run.test_loader)


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("processes", [1, 2])
def test_tensorboard_reads_the_curves_back(tmp_path, processes):
    keys = {"sparsity": 0.5, "loss_scaling_factor": "dynamic", "num_processes": processes}
    history = train(max_steps=7, log_steps=3, model_dir=tmp_path, **keys)
    found = {tag: dict(points) for tag, points in scalars(tmp_path).items()}
    logged = (3, 6, 7)
    assert found["train/loss"] == pytest.approx({s: history.losses[s - 1] for s in logged})
    assert found["train/learning_rate"][3] == pytest.approx(0.018)
    assert found["train/loss_scale"] == dict.fromkeys(logged, 2**15)
    assert found["train/sparsity"] == dict.fromkeys(logged, 0.5)
    assert min(found["train/samples_per_second"].values()) > 0
    accuracies = {step: each["accuracy"] for step, each in history.evaluations.items()}
    assert found["eval/accuracy"] == pytest.approx(accuracies)
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_steps_that_a_resumed_run_repeats_are_in_the_curves_once(tmp_path):
    keys = {"log_steps": 1, "checkpoint_steps": 2, "model_dir": tmp_path}
    train(max_steps=4, **keys)
    (tmp_path / "checkpoint_4.pt").unlink()
    train(max_steps=5, **keys)
    assert [step for step, _ in scalars(tmp_path)["train/loss"]] == [1, 2, 3, 4, 5]


def test_missing_extras_give_their_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    history = train(max_steps=1, model_dir=tmp_path, progress=True)
    assert 'pip install ".[tensorboard]"' in capsys.readouterr().out
    with pytest.raises(NanoAccelError, match=r'pip install "\.\[plot\]"'):
        history.plot()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_file_gets_plain_lines(capsys, processes):
    train(num_epochs=1, log_steps=4, progress=True, num_processes=processes)
    line = r"step \d/6: loss [\d.]+, accuracy [\d.]+, \d+ samples/s, [\d:]+ left\n"
    assert re.fullmatch(f"({line}){{2}}evaluation at step 6: loss .*\n", capsys.readouterr().out)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_terminal_gets_a_bar(monkeypatch, processes):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    train(num_epochs=2, grad_accum_steps=4, progress=True, num_processes=processes)
    assert re.search(r"\rstep 4/4 .* left, loss [\d.]+, \d+ samples/s", terminal.getvalue())


def test_without_progress_the_lines_go_to_logging(capsys, caplog):
    with caplog.at_level(logging.INFO, "nano_accel.runner"):
        train(max_steps=2, log_steps=1)
    assert capsys.readouterr().out == ""
    assert [text[:8] for text in caplog.messages] == ["step 1/2", "step 2/2", "evaluati"]


def test_the_plot_has_a_panel_for_each_metric(tmp_path):
    history = train(num_epochs=2)
    loss, accuracy = history.plot(tmp_path / "curves.png").axes
    assert (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"
    assert list(loss.lines[0].get_ydata()) == history.losses
    assert (accuracy.get_title(), list(accuracy.lines[1].get_xdata())) == ("accuracy", [6, 12])


@pytest.mark.linux
def test_a_notebook_gets_a_bar_and_one_plot(tmp_path):
    import nbformat  # it does not load under Wine
    from nbclient import NotebookClient

    cell = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.runner import runs
run = runs.build()
def step(model, batch):
    return runs.step(model, batch)
for count in (1, 2):
    keys = dict(model_dir={str(tmp_path)!r}, num_processes=count, progress=True)
    history = runs.runner(run, step, num_steps=3, **keys).train(run.loader)
history.plot()
"""
    client = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]))
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "socket")
    outputs = client.execute(cleanup_kc=True).cells[0].outputs
    text = "".join(each.get("text", "") for each in outputs)
    assert "\rstep 6/6 " in text and "Warning" not in text
    assert sum("image/png" in each.get("data", ()) for each in outputs) == 1


def test_the_example_learns_from_its_yaml_file(tmp_path):
    command = [sys.executable, ROOT / "examples" / "runner.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy ([\d.]+)%", done.stdout)[1]) > 90
    assert runs.saved_steps(tmp_path / "runs" / "spirals") == [200, 300]
