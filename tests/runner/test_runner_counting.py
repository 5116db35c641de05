"""Means and accumulated gradients weigh each sample once, however a batch is laid out."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from nano_accel import Runner

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LENGTHS = [9, 2, 5, 3, 3, 2, 12, 4, 6, 2, 7]
_OWN = torch.Generator().manual_seed(0)
SEQUENCES = [torch.randn(n, 2, generator=_OWN, dtype=torch.float64) for n in LENGTHS]
GROUPS = [[0], [1, 2, 3, 4, 5], [6, 7], [8, 9, 10]]
MODES = {
    "one process": {},
    "split": {"num_processes": 2},
    "whole batches": {"num_processes": 2, "split_batches": False, "auto_lr": False},
}


class Stream(IterableDataset):
    """Each of the loader's workers has a short last batch of its own."""

    def __iter__(self):
        worker = get_worker_info()
        return iter(SEQUENCES[worker.id :: worker.num_workers] if worker else SEQUENCES)

    def __len__(self):
        return len(SEQUENCES)


class Whole:
    """It gives a whole batch for a list of indices."""

    is_ready = True

    def __len__(self):
        return len(SEQUENCES)

    def __getitem__(self, indices):
        assert self.is_ready
        return [pad_sequence([SEQUENCES[index] for index in indices])]

    __getitems__ = __getitem__


def padded(samples):
    return [pad_sequence(samples)]


def unchanged(batch):
    return batch


def prepare(worker):
    get_worker_info().dataset.is_ready = True


def prepared_in_workers():
    dataset = Whole()
    dataset.is_ready = False
    return DataLoader(dataset, 4, collate_fn=unchanged, num_workers=1, worker_init_fn=prepare)


def of_sequences(*args, dataset=SEQUENCES, **options):
    return DataLoader(dataset, *args, collate_fn=padded, **options)


LOADERS = {
    "short last batch": lambda: of_sequences(4),
    "shuffled": lambda: of_sequences(4, shuffle=True),
    "workers": lambda: of_sequences(4, num_workers=2),
    "workers in any order": lambda: of_sequences(4, num_workers=2, in_order=False),
    "persistent workers": lambda: of_sequences(4, num_workers=1, persistent_workers=True),
    "batch sampler": lambda: of_sequences(batch_sampler=GROUPS),
    "stream": lambda: of_sequences(4, dataset=Stream()),
    "stream with workers": lambda: of_sequences(4, dataset=Stream(), num_workers=2),
    "whole batches": lambda: DataLoader(Subset(Whole(), range(11)), 4, collate_fn=unchanged),
    "prepared in workers": prepared_in_workers,
    "sampler of lists": lambda: DataLoader(
        Whole(), None, sampler=BatchSampler(range(11), 4, False)
    ),
}


def step(model, batch):
    return model(batch[0].sum(0)).square().mean()


def problem():
    torch.manual_seed(0)
    model = nn.Linear(2, 1).double()
    return model, torch.optim.SGD(model.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("mode", MODES)
def test_sequence_first_batches_weigh_as_one_large_batch(name, mode):
    (model, optimizer), (twin, plain) = problem(), problem()
    losses, loader = [], LOADERS[name]()
    for _ in range(2):
        plain.zero_grad()
        loss = step(twin, padded(SEQUENCES))
        loss.backward()
        plain.step()
        losses.append(loss.item())
    settings = {"num_epochs": 2, "grad_accum_steps": 8, "progress": False, **MODES[mode]}
    runner = Runner(model, optimizer, step, **settings)
    assert runner.train(loader).losses == pytest.approx(losses, abs=1e-12)
    assert_close(model.state_dict(), twin.state_dict(), atol=1e-12, rtol=0)
    assert runner.evaluate(loader)["loss"] == pytest.approx(step(twin, padded(SEQUENCES)).item())
    assert type(next(iter(loader))) is list


def test_a_distributed_samplers_batches_are_counted():
    model, data = problem()[0], SEQUENCES[:10]
    loader = of_sequences(3, dataset=data, sampler=DistributedSampler(data, 2, 0))
    metrics = Runner(model, None, step, num_processes=2, progress=False).evaluate(loader)
    assert metrics["loss"] == pytest.approx(step(model, padded(data)).item())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_resumed_run_counts_and_shuffles_as_the_plain_loop(tmp_path, options):
    (twin, plain), loader = problem(), of_sequences(4, shuffle=True, **options)
    for _ in range(2):
        epoch = [*loader]
        for group in epoch[:2], epoch[2:]:
            plain.zero_grad()
            total = sum(batch[0].size(1) for batch in group)
            sum(step(twin, batch) * batch[0].size(1) / total for batch in group).backward()
            plain.step()
    for last in 1, 3, 4:
        model, optimizer = problem()
        settings = {"max_steps": last, "grad_accum_steps": 2, "model_dir": tmp_path}
        runner = Runner(model, optimizer, step, progress=False, **settings)
        runner.train(of_sequences(4, shuffle=True, **options))
    assert_close(model.state_dict(), twin.state_dict(), atol=1e-12, rtol=0)


def test_samples_that_collating_drops_do_not_count():
    def without_short(samples):
        return torch.stack([each.sum(0) for each in samples if len(each) > 2])

    def mean(model, batch):
        return model(batch).square().mean()

    model, loader = problem()[0], DataLoader(SEQUENCES, 4, collate_fn=without_short)
    metrics = Runner(copy.deepcopy(model), None, mean, progress=False).evaluate(loader)
    assert metrics["loss"] == pytest.approx(mean(model, without_short(SEQUENCES)).item())


def test_a_ready_made_batch_is_counted_along_the_axis_that_its_tensors_share():
    model, ready = problem()[0], []
    for group in GROUPS:
        ready.append([*padded([SEQUENCES[index] for index in group]), torch.tensor(group)])
    metrics = Runner(model, None, step, progress=False).evaluate(ready)
    assert metrics["loss"] == pytest.approx(step(model, padded(SEQUENCES)).item())


def test_a_loader_whose_processes_are_running_goes_on_as_in_the_plain_loop():
    def run(read):
        loader = of_sequences(4, shuffle=True, num_workers=1, persistent_workers=True)
        model = problem()[0]
        assert len([*loader]) == 3
        return read(model, loader), torch.rand(1)

    def by_hand(model, loader):
        return sum(step(model, batch).item() * batch[0].size(1) for batch in loader) / 11

    def by_runner(model, loader):
        return Runner(model, None, step, progress=False).evaluate(loader)["loss"]

    assert_close(run(by_runner), run(by_hand))


def test_a_subclass_that_iterates_in_its_own_way_gets_its_own_batches():
    class Transposing(DataLoader):
        def __iter__(self):
            return (batch.transpose(0, 1) for [batch] in super().__iter__())

    model, loader = problem()[0], Transposing(SEQUENCES, 4, collate_fn=padded)
    runner = Runner(model, None, lambda m, x: step(m, [x.transpose(0, 1)]), progress=False)
    assert runner.evaluate(loader)["loss"] == pytest.approx(step(model, padded(SEQUENCES)).item())
