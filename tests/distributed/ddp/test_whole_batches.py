import copy
import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from zoo.parts import adam, batches, descend, fit, mlp, samples, sgd

import nano_accel
from nano_accel import ConfigError, accelerate


def whole_batches(workers, **flags):
    return accelerate(num_processes=workers, split_batches=False, auto_lr=False, **flags)


def regress(model, optimizer, loader):
    for _ in range(2):
        for x, y in loader:
            descend(optimizer, F.mse_loss(model(x), y))


@pytest.mark.parametrize(("processes", "rate"), [(1, 0.25), (2, 0.5)])
def test_the_worked_case_ends_at_a_quarter(processes, rate):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    loader = DataLoader(TensorDataset(torch.tensor([[0.0], [0], [1], [1]]), torch.zeros(4, 1)), 2)
    whole_batches(processes)(regress)(model, torch.optim.SGD(model.parameters(), rate), loader)
    assert model.weight.item() == 0.25


@settings(max_examples=8)
@given(count=st.integers(1, 8), deferring=st.booleans())
def test_it_equals_one_process_with_a_larger_batch_at_an_uneven_end_too(count, deferring, workers):
    def train(model, optimizer, loader):
        for _ in range(2):
            for x, y in loader:
                with nano_accel.no_sync() if deferring else torch.enable_grad():
                    descend(optimizer, F.cross_entropy(model(x), y))

    with oracle.seeded():
        model, data = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), samples(4 * count)
        plain = copy.deepcopy(model)
        train(plain, sgd(plain), DataLoader(data, 4 * workers))
        whole_batches(workers)(train)(model, sgd(model), DataLoader(data, 4))
    oracle.assert_same(model, plain)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(13))


LOADERS = {
    "shuffled": lambda: DataLoader(torch.arange(13), 2, shuffle=True),
    "unbatched": lambda: DataLoader(torch.arange(13)[:, None], None, shuffle=True),
    "with processes": lambda: DataLoader(torch.arange(13), 2, shuffle=True, num_workers=1),
    "a stream": lambda: DataLoader(Numbers(), 2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_evaluation_sees_each_sample_once_in_a_new_order_each_epoch(name, workers):
    @whole_batches(workers)
    def read(loader):
        return [nano_accel.all_gather([i for b in loader for i in b.tolist()]) for _ in range(2)]

    first, second = read(LOADERS[name]())
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(13))
    assert first != second
    assert read.report.mode == "whole batches"


def test_a_loaders_length_is_its_number_of_steps(workers):
    @whole_batches(workers)
    def train(model, optimizer, loader):
        steps = len(fit(model, optimizer, loader)) // 2
        with nano_accel.local():
            assert len(loader) == len(list(loader)) == 7
        return nano_accel.all_gather((steps, len(loader)))

    model = mlp()
    steps = math.ceil(7 / workers)
    assert train(model, sgd(model), batches(28, 4)) == [(steps, steps)] * workers


def test_leaving_the_loop_at_an_uneven_end_does_not_hang(workers):
    @whole_batches(workers)
    def read(loader):
        seen = 0
        for _ in loader:
            seen += 1
            break
        return nano_accel.all_reduce(seen, "sum")

    assert read(batches(4, 4)) == 1


def test_a_distributed_sampler_means_whole_batches_and_is_not_sharded_twice(workers):
    @accelerate(num_processes=workers)
    def read(loader):
        return nano_accel.all_gather([i for batch in loader for i in batch.tolist()])

    data = torch.arange(12)
    sampler = DistributedSampler(data, num_replicas=workers, rank=0)
    assert sorted(sum(read(DataLoader(data, 2, sampler=sampler)), [])) == list(range(12))
    assert read.report.mode == "whole batches"
    assert "auto_lr" in read.report.skipped


def test_auto_lr_warms_up_across_calls_and_stays_hidden(workers):
    @accelerate(num_processes=workers, auto_lr=True)
    def train(model, optimizer, loader):
        for x in loader:
            descend(optimizer, model(x).mean())
            assert optimizer.param_groups[0]["lr"] == 1

    with oracle.seeded():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        for _ in range(2):
            train(model, optimizer, DataLoader(torch.ones(3 * workers, 1)))
    rates = [1 + (workers - 1) * step / 1000 for step in range(6)]
    assert model.weight.item() == pytest.approx(-sum(rates), abs=1e-12)


def test_a_parameter_that_one_worker_uses_is_averaged_and_an_unused_one_stays_none(workers):
    @whole_batches(workers)
    def train(layers, loader):
        for x in loader:
            layers[nano_accel.is_main()](x).sum().backward()

    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))
    train(layers, DataLoader(torch.ones(workers, 1)))
    assert layers[1].weight.grad.item() == pytest.approx(1 / workers)
    assert layers[2].weight.grad is None


def test_ranks_get_different_dropout_masks(workers):
    @whole_batches(workers)
    def draw(loader):
        return nano_accel.all_gather([torch.rand(()).item() for _ in loader][0])

    assert len(set(draw(batches()))) == workers


@pytest.mark.parametrize("kind", ["setup", "no setup", "lazy"])
def test_a_model_made_inside_is_the_same_on_every_worker(kind, workers):
    @whole_batches(workers)
    def train(loader):
        torch.manual_seed(nano_accel.rank())
        model = nn.LazyLinear(3) if kind == "lazy" else mlp()
        optimizer = adam(model)
        if kind != "no setup":
            nano_accel.setup(model, optimizer)
        fit(model, optimizer, loader)
        return nano_accel.all_gather(model.state_dict())

    first, *others = train(batches())
    oracle.assert_same(others[-1], first, tolerance=0)


def test_whole_batches_without_a_loader_are_refused_before_any_work():
    with pytest.raises(ConfigError, match="no DataLoader was found"):
        whole_batches(2)(regress)(mlp(), None, [])
