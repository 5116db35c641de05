import math
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from every_worker import in_workers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nano_accel
from nano_accel import DivergenceError, NanoAccelWarning, accelerate, checkpoint, sparse
from nano_accel.checkpoint import CheckpointError, DamagedError
from tests.oracle import assert_same
from tests.runner import runs

VERSION_1 = Path(__file__).parent / "version_1.pt"


def epochs(run, path, last):
    first = checkpoint.load(path, **vars(run))["epoch"] if os.path.exists(path) else 0
    for epoch in range(first, last):
        runs.plain(run, 1)
        checkpoint.save(path, **vars(run), epoch=epoch + 1)
        assert torch.load(path, weights_only=True)["epoch"] == epoch + 1


def build(seed):
    return runs.build(seed=seed, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "flags",
    [None, {}, {"num_processes": 2, "sparsity": runs.RIGL}, {"num_processes": 2, "auto_lr": True}],
    ids=str,
)
def test_a_users_own_loop_resumes_exactly(tmp_path, flags):
    train = epochs if flags is None else accelerate(epochs, **flags)
    train(whole := build(0), tmp_path / "whole.pt", 3)
    expected = runs.state(whole), runs.random_numbers()
    train(build(0), tmp_path / "parts.pt", 1)
    train(run := build(1), tmp_path / "parts.pt", 3)
    assert_same((runs.state(run), runs.random_numbers()), expected, 0)


def test_what_passes_count_is_saved_and_loaded_outside_a_call(tmp_path):
    train = accelerate(runs.plain, num_processes=2, auto_lr=True)
    train(whole := build(0), 1)
    checkpoint.save(tmp_path / "a.pt", **vars(whole))
    train(whole, 1)
    checkpoint.load(tmp_path / "a.pt", **vars(run := build(1)))
    train(run, 1)
    assert_same(runs.state(run), runs.state(whole), 0)


def test_a_save_by_one_worker_needs_local(tmp_path):
    @in_workers
    def save(model, alone):
        if nano_accel.is_main():
            with nano_accel.local() if alone else torch.no_grad():
                checkpoint.save(tmp_path / "a.pt", model=model)

    with pytest.raises(DivergenceError, match="which every worker must call"):
        save(nn.Linear(1, 1), False)
    (tmp_path / "a.pt").unlink(missing_ok=True)
    save(nn.Linear(1, 1), True)
    assert checkpoint.load(tmp_path / "a.pt")["model"].keys() == {"weight", "bias"}


def test_version_1_still_opens_and_resumes():
    """The file is frozen: two steps of the run below, whose third step is checked here."""
    model = nn.Linear(2, 2).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    keys = {"max_steps": 3, "sparsity": 0.5, "loss_scaling_factor": "dynamic", "progress": False}

    def step(model, batch):
        return model(batch).sum()

    runner = nano_accel.Runner(model, optimizer, step, scheduler, checkpoint_path=VERSION_1, **keys)
    history = runner.train([torch.full((1, 2), value).double() for value in (1.0, 2.0, 3.0)])
    assert (history.steps, history.learning_rates) == ([3], [0.25])
    # From ones, with momenta 1, 2.5 and 4.25 at rates 1, 0.5 and 0.25.
    assert sorted(model.weight.flatten().tolist()) == [-2.3125, -2.3125, 0, 0]
    assert checkpoint.load(VERSION_1)["format_version"] == 1


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=40)
@given(PLAIN)
def test_plain_values_come_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values.pt"
    checkpoint.save(path, value=value, more=[10**700, {1, 2}, 1j, torch.float16])
    contents = checkpoint.load(path)
    assert (contents["value"], contents["more"]) == (value, [10**700, {1, 2}, 1j, torch.float16])


def test_numpy_in_a_scheduler_does_not_make_the_file_unreadable(tmp_path):
    run = runs.build()
    scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: np.cos(step))
    checkpoint.save(tmp_path / "a.pt", scheduler=scheduler, best=np.arange(3)[::-1])
    assert torch.load(tmp_path / "a.pt", weights_only=True)["scheduler"]["_last_lr"] == [0.02]
    assert checkpoint.load(tmp_path / "a.pt", scheduler=scheduler)["best"].tolist() == [2, 1, 0]


@pytest.mark.parametrize("kind", ["NAdam", "ASGD", "Adafactor", "Rprop", "Adagrad"])
def test_optimizer_state_keeps_its_dtypes(tmp_path, kind):
    first, second = runs.build(), runs.build()
    for run in (first, second):
        run.optimizer = getattr(torch.optim, kind)(run.model.parameters())
        run.scheduler = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [2])
    runs.plain(first, 1)
    checkpoint.save(tmp_path / "a.pt", **vars(first))
    checkpoint.load(tmp_path / "a.pt", **vars(second))
    assert_same(runs.state(second), runs.state(first), 0)


def test_every_kind_of_generator_is_restored():
    class Holder:
        def __init__(self):
            self.all = torch.Generator(), random.Random(), np.random.default_rng()
            self.old = np.random.RandomState()

        def draw(self):
            own = torch.rand(1, generator=self.all[0]), self.all[1].gauss(), self.all[2].random()
            return own, self.old.rand(), runs.random_numbers()

    holder = Holder()
    state = checkpoint.RandomState(holder).state_dict()
    expected = holder.draw()
    checkpoint.RandomState(other := Holder()).load_state_dict(state)
    assert other.draw() == expected


def test_a_refused_save_leaves_the_old_file(tmp_path):
    checkpoint.save(path := tmp_path / "new" / "a.pt", epoch=1)
    with pytest.raises(CheckpointError, match=r"notes\['f'\] is a builtin"):
        checkpoint.save(path, notes={"f": math.sin})
    with pytest.raises(CheckpointError, match="another name"):
        checkpoint.save(path, random=1)
    with pytest.raises(CheckpointError, match="Can't write"):
        checkpoint.save(path.parent, epoch=2)
    assert checkpoint.load(path)["epoch"] == 1
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["a.pt", "new"]


def test_the_data_is_on_disk_before_the_name_is(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append((tmp_path / "a.pt").exists()))
    checkpoint.save(tmp_path / "a.pt", epoch=1)
    assert seen == ([False] if os.name == "nt" else [False, True])  # there a folder has no sync


@settings(max_examples=25)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_is_never_loaded(tmp_path_factory, where, cut):
    data = bytearray(VERSION_1.read_bytes())
    place = int(where * len(data))
    data[place] ^= 1
    path = tmp_path_factory.getbasetemp() / "damaged.pt"
    path.write_bytes(data[:place] if cut else data)
    try:
        contents = checkpoint.load(path)
    except DamagedError:
        return
    assert not cut  # the bit was padding
    assert_same(contents, checkpoint.load(VERSION_1), 0)


def test_a_flipped_bit_in_the_archives_index_is_damage(tmp_path):
    data = bytearray(VERSION_1.read_bytes())
    entry = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0"))
    data[entry + 38] ^= 0x10  # the attribute that makes the first tensor a folder
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(DamagedError, match="marked as a folder"):
        checkpoint.load(tmp_path / "a.pt")


def test_a_file_can_not_run_code(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Runs()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        checkpoint.load_weights(tmp_path / "a.pt", nn.Linear(1, 1))
    assert not (tmp_path / "ran").exists()


def test_nothing_changes_unless_everything_fits(tmp_path):
    checkpoint.save(path := tmp_path / "a.pt", **vars(runs.build(seed=1)))
    run = runs.build()
    for objects, cause in [
        ({"optimizer": torch.optim.SGD(run.model.parameters())}, "is AdamW, but this one is SGD"),
        ({"optimizer": torch.optim.AdamW(run.model[0].parameters())}, r"groups of \[4\]"),
        ({"teacher": nn.Linear(1, 1)}, "holds no 'teacher'"),
        ({"epoch": 0}, "Take it from the result"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.load(path, model=run.model, **objects)
    run.model[4] = nn.Linear(8, 5)
    with pytest.raises(CheckpointError, match=r"4.weight is \(3, 8\) in the file and \(5, 8\)"):
        checkpoint.load(path, model=run.model)
    assert torch.equal(run.model[0].weight, runs.build().model[0].weight)


def test_a_plain_state_dict_is_for_load_weights(tmp_path):
    model, lazy = nn.Linear(2, 3), nn.LazyLinear(3)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="load_weights"):
        checkpoint.load(tmp_path / "a.pt", model=lazy)
    checkpoint.load_weights(tmp_path / "a.pt", lazy)
    assert torch.equal(lazy.weight, model.weight)


def test_the_old_format_opens_wherever_pytorch_reads_it_safely(tmp_path):
    model, other, path = nn.Linear(2, 3), nn.Linear(2, 3), tmp_path / "a.pt"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(CheckpointError, match="old format"):
            checkpoint.load_weights(path, other)
    else:
        checkpoint.load_weights(path, other)
        assert torch.equal(other.weight, model.weight)


def test_masks_that_are_dropped_before_a_call_are_named(tmp_path):
    run = runs.build()
    sparse.configure(0.5).attach(run.model, run.optimizer)
    checkpoint.save(tmp_path / "a.pt", model=run.model)
    with pytest.warns(NanoAccelWarning, match="zeros and no masks"):
        checkpoint.load(tmp_path / "a.pt", model=runs.build().model)
