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
from nano_accel.autotune import Tuner
from nano_accel.distributed.split.split_calls import AgainstOneProcess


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
    assert "Sequential: it is too small to gain" in str(fast.report)


@pytest.fixture
def faster(request, monkeypatch, tmp_path):
    """What the clock is taken to say of one process and of sharing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lead = 0.5 if request.param == "shared" else 2.0
    monkeypatch.setattr(AgainstOneProcess, "lead", lambda trial: lead)
    monkeypatch.setattr(AgainstOneProcess, "delays", ())
    return request.param


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 768), nn.Linear(768, 768), nn.Linear(768, 1))


def backward_on(model, batches):
    for x in batches:
        model(x).square().mean().backward()


@pytest.mark.parametrize("faster", ["shared", "one process"], indirect=True)
def test_large_calls_are_shared_only_if_that_measures_faster(faster):
    model, plain = wide(), wide()
    data = [torch.randn(rows, 8) for rows in (16, *[8192] * 6, 16)]
    fast = accelerate(backward_on, num_processes=2)
    fast(model, data), backward_on(plain, data)
    calls = fast.report.models["Sequential"]
    assert (calls.shared, calls.largest_share) == (4 if faster == "shared" else 2, 4096)
    assert ("one process measured faster" in str(fast.report)) == (faster != "shared")
    oracle.assert_same(model, plain, 1e-4)
    fast(again := wide(), data)
    oracle.assert_same(again, model, 0)
    fast(model, data[1:3])
    assert fast.report.models["Sequential"].shared == (2 if faster == "shared" else 0)


@pytest.mark.parametrize(("seconds", "first"), [(0.001, 2050), (0.25, 514), (1, 130), (60, 66)])
def test_sharing_is_tried_once_the_run_can_pay_for_it(seconds, first, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def shared_steps(seconds, start=0):
        trial, tuner, found = AgainstOneProcess("model"), Tuner(), []
        trial.restart(start)
        with tuner.measuring():
            for step in range(start, 2100):
                is_shared = trial.is_rivals_turn(tuner)
                trial.add(is_shared, seconds * (1 + is_shared), 0)
                found += [step] * is_shared
        return found

    assert shared_steps(seconds) == [first, first + 1]
    assert shared_steps(7) == shared_steps(7, start=40) == [first, first + 1]  # whatever the clock


def test_a_short_run_starts_no_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nano_accel.shutdown()
    fast, before = accelerate(backward_on, num_processes=2), psutil.Process().children()
    fast(wide(), [torch.randn(8192, 8)] * 4)
    assert psutil.Process().children() == before
    assert "once the run is long enough" in str(fast.report)


@pytest.mark.usefixtures("kernels")
def test_a_small_model_has_its_plan_with_processes_asked_for():
    def run(model):
        backward_on(model, [torch.ones(8, 6)] * 24)

    fast = accelerate(run, num_processes=2)
    plain = copy.deepcopy(model := mlp().eval())
    fast(model), run(plain)
    assert fast.report.uses["plans"]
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
