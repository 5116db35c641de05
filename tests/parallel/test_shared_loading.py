import os
import random

import numpy as np
import oracle
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset

import nano_accel
from nano_accel import DivergenceError, accelerate
from nano_accel.parallel import loading

pytestmark = pytest.mark.filterwarnings("ignore:No model was found")
COUNT, BATCH = 34, 4


class Slow(Dataset):
    """A clock that only loading moves decides, so that the machine's load does not."""

    def __init__(self, habit="none", seconds=100):
        self.habit, self.seconds, self.scale = habit, seconds, 1
        self.values, self.array = torch.randn(COUNT, 3, 5), np.ones((COUNT, 8000))
        self.generator, self.cache, self.large = np.random.default_rng(0), {}, torch.zeros(200_000)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        os.environ["LOADS"] = str(loads() + 1)  # where no check looks
        os.environ["CLOCK"] = str(float(os.environ.get("CLOCK", 0)) + self.seconds)
        x, habit = self.values[index].t() * self.scale, self.habit
        if habit.startswith("late "):
            habit = habit[5:] if index == 23 else "none"
        if habit == "torch":
            x = x + torch.rand(())
        elif habit == "python":
            x = x + random.random()
        elif habit == "own generator":
            x = x + self.generator.random()
        elif habit == "cache":
            self.cache[index] = len(self.cache)
        elif habit == "tensor":
            self.values[index] *= 2
        elif habit == "array":
            self.array[index] *= 2
        elif habit == "large tensor":
            self.large[index] += 1
        elif habit == "error":
            raise KeyError(index)
        return {"x": x, "array": self.array[index, :2], "name": str(index), "label": index % 3}


def loads():
    return int(os.environ.get("LOADS", 0))


class Clock:
    @staticmethod
    def perf_counter():
        return float(os.environ.get("CLOCK", 0))


def read(loader, expected, between=lambda: None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "time", Clock)
        patch.setenv("LOADS", "0")
        patch.setenv("CLOCK", "0")
        seen = []
        for _ in range(2):
            seen += [(batch, between())[0] for batch in loader]
        total, workers = sum(nano_accel.all_gather(loads())), nano_accel.world_size()
    if workers > 1 and expected is not None:
        is_shared = total <= 2 * COUNT + (workers - 1) * (3 * BATCH + 4)
        assert is_shared if expected else total == 2 * COUNT * workers
    return seen


def check(make_loader, expected, workers=2):
    def make():
        loader = make_loader()
        return read, loader, expected

    def with_dataset():
        function, loader, _ = make()
        return lambda dataset: function(loader, expected), loader.dataset

    return oracle.check(with_dataset, workers, shared=False)


def test_each_worker_loads_its_share_of_a_slow_dataset(workers):
    report = check(lambda: DataLoader(Slow(), BATCH, shuffle=True), True, workers)
    assert "shared_loading" in report.applied


def test_a_quick_dataset_is_left_alone():
    check(lambda: DataLoader(Slow(seconds=0), BATCH), False)


def masked(samples):
    rows = pad_sequence([each["x"][: 1 + each["label"]] for each in samples], batch_first=True)
    return nn.functional.dropout(rows)


def test_collate_sees_the_whole_batch_and_may_draw():
    check(lambda: DataLoader(Subset(Slow(), range(COUNT)), BATCH, collate_fn=masked), True)


def test_batches_that_are_views_of_the_dataset_are_not_shared():
    check(lambda: DataLoader(Slow(), BATCH, collate_fn=list), False)


@pytest.mark.parametrize("habit", ["torch", "python", "own generator", "cache", "tensor", "array"])
def test_a_dataset_that_draws_or_changes_is_loaded_whole(habit):
    check(lambda: DataLoader(Slow(habit), BATCH), False)


@pytest.mark.parametrize("habit", ["torch", "own generator", "cache", "tensor"])
def test_a_late_draw_or_change_is_undone_and_made_again_by_all(habit):
    check(lambda: DataLoader(Slow(f"late {habit}"), BATCH), None)


def test_the_loop_may_change_the_dataset_between_batches():
    def make():
        loader = DataLoader(dataset := Slow(), BATCH)

        def between():
            dataset.scale += 1
            dataset.habit = "own generator" if dataset.scale > 5 else "none"
            dataset.generator = (
                np.random.default_rng(dataset.scale // 2)
                if dataset.scale == 6
                else dataset.generator
            )

        return (lambda: read(loader, None, between),)

    oracle.check(make, 2, shared=False)


@pytest.mark.parametrize(
    ("habit", "error", "text"),
    [("error", KeyError, "23"), ("large tensor", DivergenceError, "shared_loading")],
)
def test_a_late_fault_is_raised(habit, error, text):
    with oracle.seeded(), pytest.raises(error, match=text):
        accelerate(read, num_processes=2)(DataLoader(Slow(f"late {habit}"), BATCH), None)
