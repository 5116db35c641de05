"""What a released program may rely on. A line of public_names.txt may be added, never changed."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nano_accel
from nano_accel.config.flags import Config, Flags

ROOT = Path(__file__).parent.parent
JOB = ("config", "modules", "optimizers", "loaders")


def public(module=nano_accel, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{name}.")
        else:
            yield prefix + name, value


def everything():
    return [*public(), *public(nano_accel.runner, "runner.")]


def described(name, value):
    ours = [k for k in getattr(value, "__mro__", ()) if k.__module__.startswith("nano_accel")]
    if isinstance(value, type) and issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        return
    if name == "passes.Job":  # we make these, and a program only reads them
        yield from (
            f"{name}.{field}"
            for field in (*JOB, "rank", "world_size", "mode")
            if hasattr(value(Config()), field)
        )
        ours = []
        yield from (
            f"{name}.{each}{inspect.signature(getattr(value, each))}".replace("'", "")
            for each in ("parameters", "notes_on", "warn")
        )
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
    else:
        yield f"{name}{inspect.signature(value)}".replace("'", "")
    for kind in ours if name == "sparse.SparsityAlgorithm" else ours[:1]:
        for member, own in vars(kind).items():
            if member == "step" and issubclass(kind, torch.optim.Optimizer):
                continue  # PyTorch's, which it wraps in each class when the first one is made
            if member[0] != "_" and callable(getattr(kind, member)):
                yield f"{name}.{member}{inspect.signature(getattr(kind, member))}".replace("'", "")
            elif member[0] != "_" and isinstance(own, property):
                yield f"{name}.{member}"


def listing():
    lines = [line for name, value in everything() for line in described(name, value)]
    return [*lines, *(f"flag {name}" for name in Flags.__annotations__)]


def test_the_names_and_their_signatures_are_pinned():
    assert listing() == (ROOT / "tests/public_names.txt").read_text().splitlines()


def test_each_has_a_docstring_and_is_in_the_docs():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name, value in everything() if not value.__doc__] == []
    assert [name for name, _ in everything() if name.split(".")[-1] not in docs] == []


@pytest.mark.linux
def test_importing_changes_nothing_in_the_process_and_loads_no_extra():
    script = """
import logging, os, random, signal, sys, threading, warnings
import torch

def state():
    patchable = (torch, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.autograd,
                 torch.nn.functional, torch.utils.data.DataLoader)
    return (
        dict(os.environ), sorted(os.listdir("/dev/fd")), threading.active_count(),
        torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(),
        [signal.getsignal(number) for number in signal.valid_signals()],
        list(warnings.filters), list(logging.root.handlers), list(sys.meta_path), sys.excepthook,
        [{name: id(value) for name, value in vars(owner).items()} for owner in patchable],
    )

before, modules = state(), set(sys.modules)
import nano_accel
assert [name for name in sys.modules if name.startswith("nano_accel.")] == []
nano_accel.accelerate
assert not {"nano_accel.runner", "nano_accel.checkpoint"} & set(sys.modules)
from nano_accel import *
assert state() == before
slow = {"ray", "matplotlib", "tensorboard", "yaml", "sympy", "torch._dynamo", "tqdm.auto"}
assert not slow & set(sys.modules) - modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_any_name_may_be_the_first_that_is_used():
    script = """
import sys, torch

for name in sys.argv[1:]:
    for loaded in [each for each in sys.modules if each.startswith("nano_accel")]:
        del sys.modules[loaded]
    import nano_accel
    assert name in dir(nano_accel)
    assert getattr(nano_accel, name).__name__.endswith(name)
assert not hasattr(nano_accel, "accelerated")
"""
    subprocess.run([sys.executable, "-c", script, *nano_accel.__all__, "runner"], check=True)


@pytest.mark.timeout(600)
@pytest.mark.linux
def test_a_type_checker_sees_the_functions_own_signature_and_the_flags(tmp_path, monkeypatch):
    from mypy import api

    program = """
from typing import assert_type
from nano_accel import Report, accelerate
from nano_accel import accelerated  # type: ignore[attr-defined]

@accelerate(num_processes=2)
def train(epochs: int, *, name: str = "") -> list[float]: return []

class Experiment:
    @accelerate
    def fit(self, epochs: int) -> str: return ""

assert_type(train(3, name="a"), list[float])
assert_type(train.report, Report)
assert_type(Experiment().fit(3), str)
train("3")  # type: ignore[arg-type]
accelerate(num_process=2)  # type: ignore[call-overload]
accelerate(distributed_backend="mpi")  # type: ignore[call-overload]
"""
    monkeypatch.chdir(ROOT)
    (tmp_path / "program.py").write_text(program)
    output, errors, status = api.run([str(tmp_path / "program.py")])
    assert status == 0, output + errors
