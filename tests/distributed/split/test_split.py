import copy

import oracle
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from zoo import LOOPS
from zoo.parts import ConvNet, batches, classify, descend, fit, mlp, samples

import nano_accel
from nano_accel import accelerate


def sharing(workers, **flags):
    return accelerate(num_processes=workers, **oracle.sharing(**flags))


def test_the_worked_convolution_step(workers):
    model = nn.Conv2d(2, 1, (1, 2), bias=False)
    nn.init.ones_(model.weight)
    x = torch.tensor([[1.0, 0, 1, 0], [1, 0, 2, 0], [0, 3, 1, 0], [1, 1, 2, 1]]).view(4, 2, 1, 2)

    @sharing(workers, channels_last=True)
    def train(model, optimizer):
        descend(optimizer, F.mse_loss(model(x).flatten(), torch.tensor([0.0, 1, 0, 1])))

    train(model, torch.optim.SGD(model.parameters(), 0.25))
    assert model.weight.flatten().tolist() == pytest.approx([0, -1, -1.25, 0.5], abs=1e-6)


def test_a_distributed_sampler_made_inside_has_all_the_data(workers):
    def train(model, optimizer, data):
        sampler = DistributedSampler(data, nano_accel.world_size(), nano_accel.rank())
        return fit(model, optimizer, DataLoader(data, 4, sampler=sampler))

    oracle.check(lambda: (train, *classify(mlp())[1:3], samples()), workers)


def test_a_model_that_the_function_makes_is_shared(workers):
    oracle.check(lambda: (lambda: fit(*classify(mlp())[1:]),), workers)


def test_a_block_is_shared(workers):
    with oracle.seeded():
        expected = fit(*classify(mlp())[1:])
    with oracle.seeded(), sharing(workers) as report:
        found = fit(*classify(mlp())[1:])
    oracle.assert_same(found, expected)
    assert str(report.models["Sequential"]).startswith("8 calls shared, 0 whole; at most")
    assert (report.mode, report.num_processes, len(report.cores)) == ("split", workers, workers)


def test_a_small_call_starts_no_worker_and_the_report_says_why():
    nano_accel.shutdown()
    fast = accelerate(lambda *args: (fit(*args), psutil.Process().children()), num_processes=2)
    before = psutil.Process().children()
    assert fast(*classify(mlp())[1:])[1] == before
    assert "0 calls shared, 8 whole; it is too small to gain" in str(fast.report)


def test_a_model_is_shared_once_its_batch_is_large_enough():
    def run(model, batches):
        return [model(x).square().mean().backward() for x in batches]

    model = nn.Sequential(nn.Linear(8, 768), nn.Linear(768, 768), nn.Linear(768, 1))
    plain, data = copy.deepcopy(model), [torch.randn(rows, 8) for rows in (16, 16, 8192, 16)]
    fast = accelerate(run, num_processes=2)
    fast(model, data), run(plain, data)
    calls = fast.report.models["Sequential"]
    assert (calls.shared, calls.whole, calls.largest_share, calls.reason) == (1, 3, 4096, None)
    oracle.assert_same(model, plain, 1e-4)


def test_a_call_without_rows_says_so(workers):
    report = oracle.check(
        lambda: (lambda model: model(torch.ones(1, 6)), mlp()), workers, shared=False
    )
    assert "a row for each process" in report.models["Sequential"].reason


def test_a_run_repeats_bit_for_bit(workers):
    wrap = sharing(workers)
    first, second = (oracle.outcome(LOOPS["gan"], wrap, torch.float32)[0] for _ in range(2))
    oracle.assert_same(first, second, tolerance=0)


def test_without_sync_batchnorm_each_worker_has_its_own_statistics(workers):
    def run(model, x, parts):
        y = torch.cat([model(part) for part in x.chunk(parts)])
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        (slope.square().sum() + y.cos().sum()).backward()
        return y.detach(), x.grad, model.weight.grad

    x, model = torch.randn(12, 4, dtype=torch.float64), nn.BatchNorm1d(4).double()
    plain, first = copy.deepcopy(model), copy.deepcopy(model)
    found = sharing(workers, sync_batchnorm=False)(run)(model, x.clone().requires_grad_(), 1)
    oracle.assert_same(found, run(plain, x.clone().requires_grad_(), workers))
    first(x.chunk(workers)[0])
    torch.testing.assert_close(model.running_var, first.running_var)


@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_bf16_in_workers_matches_bf16_in_one_process(workers):
    def make():
        return classify(ConvNet(), batches(32, shape=(2, 6, 6)))

    runs = [oracle.outcome(make, sharing(n, precision="bf16"), torch.float32) for n in (1, workers)]
    assert runs[1][0]["returned"] == pytest.approx(runs[0][0]["returned"], abs=0.05)
    oracle.assert_shared(runs[1][1].report, workers)
