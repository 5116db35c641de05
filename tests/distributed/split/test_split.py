import os

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from zoo import LOOPS
from zoo.parts import ConvNet, batches, classify, descend, fit, mlp, samples, sgd

import nano_accel
from nano_accel import ConfigError, DivergenceError, NanoAccelWarning, accelerate


class Telling(nn.Linear):
    def forward(self, x):
        os.environ["ROWS"] = str(len(x))  # where no check looks
        return super().forward(x)


def test_each_worker_computes_only_its_rows(workers):
    @accelerate(num_processes=workers)
    def run(model):
        model(torch.randn(7, 6))
        return nano_accel.all_gather(int(os.environ["ROWS"]))

    assert run(Telling(6, 3)) == {2: [4, 3], 3: [3, 2, 2]}[workers]


def test_gloo_gives_the_plain_result():
    report = oracle.check(LOOPS["gan"], 2, process_group_backend="gloo")
    assert report.exchange == "gloo"


def test_the_worked_convolution_step(workers):
    model = nn.Conv2d(2, 1, (1, 2), bias=False)
    nn.init.ones_(model.weight)
    x = torch.tensor([[1.0, 0, 1, 0], [1, 0, 2, 0], [0, 3, 1, 0], [1, 1, 2, 1]]).view(4, 2, 1, 2)

    @accelerate(num_processes=workers, channels_last=True)
    def train(model, optimizer):
        descend(optimizer, F.mse_loss(model(x).flatten(), torch.tensor([0.0, 1, 0, 1])))

    train(model, torch.optim.SGD(model.parameters(), 0.25))
    assert model.weight.flatten().tolist() == pytest.approx([0, -1, -1.25, 0.5], abs=1e-6)


class Unseeded(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor(np.random.default_rng().random(6), dtype=torch.float32), index % 3


def test_an_unseeded_loader_gives_every_worker_the_same_batch(workers):
    @accelerate(num_processes=workers)
    def train(model, optimizer, loader):
        return nano_accel.all_gather(fit(model, optimizer, loader))

    losses = train(*classify(mlp(), DataLoader(Unseeded(), 8))[1:])
    assert len(losses[0]) == 6
    assert losses == [losses[0]] * workers


@pytest.mark.parametrize("part", ["inputs", "losses"])
def test_unseeded_data_outside_a_loader_is_an_error_with_the_fix(part, workers):
    @accelerate(num_processes=workers)
    def train(model):
        noise = torch.tensor(np.random.default_rng().random((8, 1)), dtype=torch.float32)
        x = torch.ones(8, 6)
        (model(x * noise) if part == "inputs" else model(x) * noise).sum().backward()

    with pytest.raises(DivergenceError, match=f"different {part}.*\n.*Seed the generator"):
        train(mlp())


def test_a_model_call_on_one_worker_names_local(workers):
    @accelerate(num_processes=workers)
    def train(model):
        if nano_accel.is_main():
            model(torch.ones(8, 6))

    with pytest.raises(DivergenceError, match=r"(?s)worker 0: calling Sequential.*local\(\)"):
        train(mlp())


def test_weights_changed_on_one_worker_are_noticed_at_the_next_call(workers):
    @accelerate(num_processes=workers)
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        if nano_accel.is_main():
            nn.init.zeros_(model[0].weight)
        model(torch.ones(8, 6))

    with pytest.raises(DivergenceError, match="weights of worker 1"):
        train(*classify(mlp())[1:])


def test_a_last_change_on_the_main_worker_is_kept(workers):
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        if nano_accel.is_main():
            nn.init.zeros_(model[0].weight)

    oracle.check(lambda: (train, *classify(mlp())[1:]), workers)


def test_a_distributed_sampler_made_inside_is_refused(workers):
    @accelerate(num_processes=workers)
    def train(model, optimizer, data):
        sampler = DistributedSampler(data, nano_accel.world_size(), nano_accel.rank())
        fit(model, optimizer, DataLoader(data, 4, sampler=sampler))

    model = mlp()
    with pytest.raises(ConfigError, match="setup"):
        train(model, sgd(model), samples())


def test_a_function_without_a_model_says_that_nothing_was_split(workers):
    def train():
        return fit(*classify(mlp())[1:])

    with pytest.warns(NanoAccelWarning, match="nano_accel.setup"):
        oracle.check(lambda: (train,), workers, shared=False)


def test_a_run_repeats_bit_for_bit(workers):
    wrap = accelerate(num_processes=workers)
    first, second = (oracle.outcome(LOOPS["gan"], wrap, torch.float32)[0] for _ in range(2))
    oracle.assert_same(first, second, tolerance=0)


def test_inexact_rng_calls_differ_between_samples_and_repeat_for_a_seed(workers):
    @accelerate(num_processes=workers, exact_random=False)
    def masks(model):
        torch.manual_seed(1)
        return torch.cat([model(torch.ones(6, 1)) == 0 for _ in range(3)])

    model = nn.Sequential(nn.Linear(1, 200), nn.Dropout(0.5))
    first = masks(model)
    assert masks.report.models["Sequential"].shared == 3
    assert len(first.unique(dim=0)) == 18
    assert torch.equal(first, masks(model))


def test_without_sync_batchnorm_each_worker_has_its_own_statistics(workers):
    @accelerate(num_processes=workers, sync_batchnorm=False)
    def run(model, x):
        return model(x).detach(), model.eval()(x).detach()

    x, model = torch.randn(12, 4), nn.BatchNorm1d(4)
    trained, evaluated = run(model, x)
    own = [F.batch_norm(part, None, None, training=True) for part in x.chunk(workers)]
    torch.testing.assert_close(trained, torch.cat(own))
    torch.testing.assert_close(evaluated, model(x))


@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_bf16_in_workers_matches_bf16_in_one_process(workers):
    def make():
        return classify(ConvNet(), batches(32, shape=(2, 6, 6)))

    runs = [
        oracle.outcome(make, accelerate(num_processes=n, precision="bf16"), torch.float32)
        for n in (1, workers)
    ]
    assert runs[1][0]["returned"] == pytest.approx(runs[0][0]["returned"], abs=0.05)
    oracle.assert_shared(runs[1][1].report, workers)
