"""Passes that users add: their order, their conflicts, and their way into workers."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from every_worker import in_workers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nano_accel import ConfigError, accelerate, all_gather, setup
from nano_accel.config.flags import parse
from nano_accel.passes import Pass, register_pass, registry
from nano_accel.passes.built_in import BUILT_IN

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class Noting(Pass):
    name = "noting"

    def __init__(self, name="noting", log=None, after=(), conflicts=(), skip=None):
        self.name, self.log = name, [] if log is None else log
        self.after, self.conflicts, self.skip = after, conflicts, skip

    def skip_reason(self, job):
        return self.skip

    @contextlib.contextmanager
    def apply(self, job):
        self.log.append(f"+{self.name}")
        try:
            yield f"{len(job.modules)} models"
        finally:
            self.log.append(f"-{self.name}")


class Labelling(Pass):
    name = "labelling"

    @contextlib.contextmanager
    def apply(self, job):
        (model,) = job.modules
        model.label = job.rank, job.world_size, len(job.optimizers), job.config.num_processes
        yield
        del model.label


def report_of(*args, **flags):
    function = accelerate(lambda *args: None, **flags)
    function(*args)
    return function.report


def test_a_pass_is_given_as_an_object_a_class_or_a_registered_name():
    assert register_pass(Labelling) is Labelling
    register_pass(Noting("object"))
    for passes in ([Labelling()], [Labelling], ["labelling"], "labelling"):
        assert report_of(nn.Linear(1, 1), passes=passes).applied["labelling"] == "on"
    assert report_of(passes=["object"]).applied["object"] == "0 models"
    assert "labelling" not in report_of().applied | report_of().skipped


def test_registering_a_name_again_replaces_it_for_later_decorators():
    old, new = register_pass(Noting()), Noting()
    earlier = accelerate(lambda: None, passes=["noting"])
    register_pass(new)
    report_of(passes=["noting"])
    assert (old.log, new.log) == ([], ["+noting", "-noting"])
    earlier()
    assert old.log == new.log


def test_passes_are_undone_in_reverse_even_after_an_exception():
    log = []
    passes = [Noting("b", log, after="a"), Noting("a", log, after=["absent", "fused"])]
    with pytest.raises(ZeroDivisionError):
        accelerate(lambda: 1 / 0, passes=passes)()
    assert log == ["+a", "+b", "-b", "-a"]


def test_a_pass_that_fails_to_apply_undoes_the_earlier_ones():
    first = Noting()
    with pytest.raises(ValueError, match="unpack"):
        report_of(passes=[first, Labelling])
    assert first.log == ["+noting", "-noting"]


def test_setup_applies_a_pass_again_to_the_larger_job():
    noting = Noting()
    function = accelerate(lambda: setup(nn.Linear(1, 1)), passes=[noting])
    function()
    assert noting.log == ["+noting", "-noting"] * 2
    assert function.report.applied["noting"] == "1 models"


@given(st.permutations("abcde"), st.sets(st.sampled_from([*itertools.combinations("abcde", 2)])))
def test_every_pass_comes_after_those_that_it_names(names, pairs):
    passes = [Noting(name, after=[a for a, b in pairs if b == name]) for name in names]
    order = [each.name for each in registry.in_order(parse({"passes": passes}))]
    assert sorted(order) == sorted([*names, *(each.name for each in BUILT_IN)])
    assert all(order.index(first) < order.index(second) for first, second in pairs)


def test_every_pass_is_in_the_report_as_applied_or_with_a_reason():
    passes = [Noting("on"), Noting("skips", skip="no reason to"), Noting("off")]
    report = report_of(nn.Linear(1, 1), passes=passes, disable="off")
    assert (report.skipped["skips"], report.skipped["off"]) == ("no reason to", "disabled")
    assert [each.log for each in passes] == [["+on", "-on"], [], []]
    assert all(isinstance(each, Pass) for each in BUILT_IN)
    names = [each.name for each in (*BUILT_IN, *passes)]
    assert sorted([*report.applied, *report.skipped]) == sorted(names)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ({"passes": [Noting("a", conflicts=["b"]), Noting("b")]}, "'a' and 'b'"),
        ({"passes": [Noting("a"), Noting("b", conflicts="a")]}, "'a' and 'b'"),
        (
            {"passes": [Noting("a", conflicts=["precision"])], "precision": 64},
            "'precision' and 'a'",
        ),
        ({"shard_embeddings": True, "compile": True}, "'shard_embeddings' and 'compile'"),
    ],
)
def test_a_conflict_between_requested_passes_names_both(flags, names):
    with pytest.raises(ConfigError, match=f"{names} conflict"):
        accelerate(**flags)


def test_a_pass_that_nobody_asked_for_gives_way():
    report = report_of(passes=[Noting(conflicts=["fused", "precision"])])
    assert report.skipped["fused"] == "it conflicts with noting" and "noting" in report.applied
    assert "timing" in report_of(passes=[Noting(conflicts=["timing"], skip="not now")]).applied


def test_a_pass_can_refuse_flags_when_the_decorator_is_applied():
    class Single(Noting):
        def check(self, config):
            if config.num_processes != 1:
                raise ConfigError("one process only")

    with pytest.raises(ConfigError, match="one process only"):
        accelerate(passes=[Single], num_processes=2)


class Undecorated(Noting):
    name = "undecorated"

    def apply(self, job):
        yield


class Abstract(Pass):
    name = "abstract"


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (["labeling"], "Did you mean 'labelling'"),
        (["fused"], "is built in"),
        ([print], "is not a pass"),
        ([Abstract], "incomplete"),
        ([Noting("")], "incomplete"),
        ([Noting("fused")], "name of a built-in"),
        ([Undecorated], "contextmanager"),
        ([Noting(), Noting()], "Two passes are named 'noting'"),
        ([Noting("a", after="b"), Noting("b", after="a")], "'a', 'b' wait for each other"),
    ],
)
def test_a_bad_pass_is_refused_with_the_fix(passes, message):
    register_pass(Labelling)
    with pytest.raises(ConfigError, match=message):
        accelerate(passes=passes)


def test_a_registered_pass_is_applied_in_every_worker_and_leaves_no_trace(workers):
    register_pass(Labelling)
    model = nn.Linear(1, 1)
    labels = in_workers(num_processes=workers, passes=["labelling"])(
        lambda model, optimizer: all_gather(model.label)
    )(model, torch.optim.SGD(model.parameters()))
    assert labels == [(rank, workers, 1, workers) for rank in range(workers)]
    assert not hasattr(model, "label")


@pytest.mark.linux
def test_a_pass_from_a_notebook_cell_reaches_workers_and_can_be_edited(tmp_path):
    import nbformat  # it does not load under Wine
    from nbclient import NotebookClient

    start = f"""
import contextlib, sys
sys.path.insert(0, {str(ROOT)!r})
import torch
from nano_accel import accelerate, all_gather
from nano_accel.passes import Pass, register_pass
model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader([])
flags = dict(num_processes=2, split_batches=False)
"""
    define = """
@register_pass
class Label(Pass):
    name = "label"

    @contextlib.contextmanager
    def apply(self, job):
        job.modules[0].label = {} + job.rank
        yield
"""
    call = "print(accelerate(lambda _: all_gather(model.label), **flags, passes={})(loader))"
    sources = [start, define.format(10), call.format("['label']")]
    sources += [define.format(20), call.format("['label']"), call.format("[Label()]")]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    client = NotebookClient(notebook, timeout=170)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "socket")
    outputs = [output for cell in client.execute(cleanup_kc=True).cells for output in cell.outputs]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert printed == "[10, 11]\n[20, 21]\n[20, 21]\n"


def test_the_example_is_short_and_clips():
    example = ROOT / "examples/custom_pass.py"
    assert len(example.read_text().splitlines()) < 40
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "moved by 0.50" in done.stdout and "gradients, clip" in done.stdout
