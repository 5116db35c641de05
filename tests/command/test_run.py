"""`python -m nano_accel run`, against `python` itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nano_accel.command import run
from nano_accel.config.flags import Flags

ROOT = Path(__file__).parents[2]
LIGHT = """
import atexit, os, pickle, sys
class Own: ...
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own)).__name__))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print("torch" in sys.modules, sys.modules["__main__"].Own is Own)
"""
TRAINING = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
model(torch.ones(4)).sum().backward()
print(torch.get_num_threads(), model.weight.dtype)
sys.exit(3)
"""


def python(folder, *words):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def accelerated(folder, *words):
    return python(folder, "-m", "nano_accel", "run", *words)


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('why')", "1 / 0", "def ("])
@pytest.mark.parametrize("how", [["package/main.py"], ["-m", "package.main"], ["-m", "package"]])
def test_a_script_sees_and_ends_as_under_python(tmp_path, how, ending):
    (tmp_path / "package").mkdir()
    for name in ("main.py", "__main__.py"):
        (tmp_path / "package" / name).write_text(
            LIGHT + ending, encoding="utf-8-sig", newline="\r\n"
        )
    words = *how, "--precision", "its own", "-m", "--help", "--", "x"
    plain, ours = python(tmp_path, *words), accelerated(tmp_path, "--compile", *words)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    if how[0] != "-m":  # there Python shows runpy's frames too
        assert (
            ours.stderr.replace("nano_accel: the script did not import torch.\n", "")
            == plain.stderr
        )


def test_top_level_code_gets_the_flags_and_its_own_settings_and_a_report(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    done = accelerated(tmp_path, "--precision", "64", "--disable=fused,loader", "train.py")
    assert (done.returncode, done.stdout) == (3, "1 torch.float64\n")
    assert done.stderr.startswith("nano_accel\n") and "applied   precision" in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name a script"),
        (["missing.py"], "no file 'missing.py'"),
        (["-m", "missing"], "no module 'missing'"),
        (["--precison", "64", "train.py"], "--precison"),
        pytest.param(
            ["--num_processes", "2", "--auto-lr", "train.py"],
            "in a function",
            marks=pytest.mark.linux,
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, words, said):
    (tmp_path / "train.py").write_text(TRAINING)
    done = accelerated(tmp_path, *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and "Traceback" not in done.stderr


def test_it_has_every_flag_that_a_command_line_can_give():
    assert {*run._VALUES, *run._SWITCHES.split(), "disable", "passes"} == set(Flags.__annotations__)
