"""Objects that the function makes, loads or copies are taken in when they are first used."""

import contextlib
import copy
import gc
import io
import weakref

import forcing
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate
from nano_accel.passes import Pass

pytestmark = pytest.mark.usefixtures("kernels")


def cnn():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 6 * 6, 4))


def train(model, parameters=None):
    optimizer = torch.optim.Adam(parameters or model.parameters(), eps=1e-3)
    data = TensorDataset(torch.randn(12, 3, 8, 8), torch.randint(4, (12,)))
    loader = DataLoader(data, 4, shuffle=True)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return optimizer


def loaded():
    torch.save(cnn(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [*cnn()]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


MAKERS = {
    "made": lambda: train(cnn()),
    "loaded": lambda: train(loaded()),
    "copied": lambda: train(copy.deepcopy(cnn())),
    "a plain list": lambda: train(m := Listed(), nn.Sequential(*m.layers).parameters()),
    "one for each fold": lambda: [train(cnn()) for _ in range(3)],
}


@pytest.mark.parametrize("name", MAKERS)
def test_they_get_the_kernels_and_plains_result(name):
    def make():
        return (lambda: MAKERS[name](),)

    with forcing.forced("first"):
        report = oracle.check(make, 1, dtype=torch.float32, tolerance=2e-4)
    assert report.operators.keys() >= {"convolution", "matmul"}
    assert report.applied.keys() >= {"channels_last", "fused", "loader"}


@pytest.mark.filterwarnings("ignore:This CPU has no native")
@pytest.mark.parametrize(
    "flags", [{}, {"precision": 64}, {"precision": "bf16"}, {"sparsity": 0.5}], ids=str
)
def test_a_model_that_is_dropped_is_freed(flags):
    def function():
        for _ in range(2):
            optimizer = train(model := cnn())
            references = [*map(weakref.ref, (model, model[0].weight, optimizer))]
            del model, optimizer
            gc.collect()
            assert [each() for each in references] == [None] * 3

    with forcing.forced("first"):
        accelerate(function, **flags)()


def test_precision_takes_hold_at_the_first_call_and_ends_with_the_function():
    @accelerate(precision=64)
    def function():
        model = cnn()
        dtypes = [model[0].weight.dtype]
        optimizer = train(model)
        return model, optimizer, [*dtypes, model[0].weight.dtype]

    model, optimizer, dtypes = function()
    assert dtypes == [torch.float32, torch.float64]
    weight = model[0].weight
    assert weight.dtype is weight.grad.dtype is optimizer.state[weight]["exp_avg"].dtype
    assert weight.dtype is torch.float32


def test_sparsity_takes_hold_at_the_first_step_and_spares_a_teacher():
    @accelerate(sparsity=0.5)
    def function():
        teacher, pupils = cnn(), [cnn(), cnn()]
        teacher(torch.ones(1, 3, 8, 8))
        for pupil in pupils:
            train(pupil)
        return [each[2].weight.eq(0).float().mean().item() for each in (teacher, *pupils)]

    assert function() == [0, 0.5, 0.5]
    assert "masks on" in function.report.applied["sparsity"]


def test_an_added_pass_sees_each_object_before_its_first_use():
    class Seeing(Pass):
        name = "seeing"

        @contextlib.contextmanager
        def apply(self, job):
            seen.append((len(job.modules), len(job.optimizers), len(job.loaders)))
            yield

    seen = []
    accelerate(MAKERS["made"], passes=[Seeing()])()
    assert seen == [(0, 0, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1)]


def replaying(model, x):
    """As a cached contrastive loss does."""
    with torch.no_grad():
        cached = model(x)
    cached.requires_grad_().square().sum().backward()

    def replay(scale):
        with torch.enable_grad():
            ((model(x) * cached.grad).sum() * scale).backward()

    loss = torch.ones((), requires_grad=True)
    loss.register_hook(replay)
    loss.backward()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_model_call_in_a_backward_hook_gets_the_kernels(processes):
    def make():
        return replaying, nn.Linear(8, 8), torch.randn(8, 8)

    with forcing.forced("first", processes):
        report = oracle.check(make, processes, dtype=torch.float32, tolerance=2e-4)
    assert report.operators["matmul"] >= 2


class Graphs:
    def __init__(self):
        self.nodes = torch.ones(8, 8)


class Reading(nn.Linear):
    def forward(self, x):
        if isinstance(x, Graphs):
            return super().forward(x.nodes)
        return torch.sparse.mm(x, self.weight)


def test_a_sparse_input_says_why_it_runs_whole_and_an_object_of_tensors_is_shared():
    fast = accelerate(lambda model, x: model(x).sum().backward(), num_processes=2, disable="tuning")
    fast(Reading(8, 8), Graphs())
    assert fast.report.models["Reading"].shared == 1
    fast(Reading(8, 8), torch.eye(8).to_sparse())
    reason = "a sparse"
    assert reason in fast.report.models["Reading"].reason and reason in str(fast.report)
