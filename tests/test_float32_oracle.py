"""In float32, with each of our implementations forced in turn, the zoo gives plain's result."""

import warnings

import forcing
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import LOOPS, layers

import nano_accel

pytestmark = pytest.mark.usefixtures("kernels")


def check(make, workers, turn, lowered=True, **flags):
    with forcing.forced(turn, workers, lowered):
        return oracle.check(make, workers, dtype=torch.float32, tolerance=2e-4, **flags)


@pytest.mark.parametrize("turn", forcing.TURNS)
@pytest.mark.parametrize("name", LOOPS)
def test_one_process_gives_the_plain_result(name, turn):
    check(LOOPS[name], 1, turn)


@pytest.mark.parametrize("turn", forcing.TURNS)
@pytest.mark.parametrize("name", LOOPS)
def test_workers_give_the_plain_result(name, turn, workers):
    check(LOOPS[name], workers, turn)


EXPOSURES = {
    "NumPy": lambda tensor: tensor.detach().numpy(),
    "shared": lambda tensor: tensor.untyped_storage().share_memory_(),
}


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("exposure", EXPOSURES)
@pytest.mark.parametrize("name", LOOPS)
def test_tensors_may_be_reachable_past_pytorch(name, exposure, processes):
    def make():
        made = LOOPS[name]()
        for each in oracle.flatten(made).values():
            if isinstance(each, torch.Tensor):
                EXPOSURES[exposure](each)
        return made

    check(make, processes, "first")


def test_the_zoo_reaches_every_implementation():
    won, wide = set(), [make for make in LOOPS.values() if make.__module__ == layers.__name__]
    with forcing.native_calls() as seen:
        for turn in forcing.TURNS:
            for disable in ((), "graph"):
                won.update(*(check(make, 1, turn, disable=disable).tuned.values() for make in wide))
    assert won >= {name for names in forcing.TURNS.values() for name in names} - {"im2col", "CSR"}
    assert seen >= {
        "norm_forward",
        "norm_corrections",
        "run_program",
        "lstm_forward",
        "gelu",
        "bernoulli",
        "adam_step",
        "bias_gradient",
    }


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v)


class Lstm(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def after_convolution(*layers):
    return nn.Sequential(nn.Conv2d(3, 32, 5, padding=2), *layers)


# A model, a sample's shape, and the most rows that are still below the real threshold.
STRADDLING = {
    "layout": (lambda: nn.Conv2d(1, 64, 5, padding=2), (1, 16, 16), 2),
    "linear": (lambda: nn.Linear(256, 256), (50, 256), 2),
    "linear's rows": (lambda: nn.Linear(1024, 512), (1024,), 31),
    "zero skipping": (lambda: nn.Sequential(nn.ReLU(), nn.Linear(256, 256)), (200, 256), 2),
    "bias gradient": (lambda: nn.Linear(128, 256), (200, 128), 2),
    "convolution": (lambda: nn.Conv2d(32, 32, 3, padding=1), (32, 14, 14), 2),
    "batch norm": (lambda: after_convolution(nn.BatchNorm2d(32)), (3, 15, 15), 2),
    "group norm": (lambda: after_convolution(nn.GroupNorm(4, 32)), (3, 15, 15), 2),
    "pooling": (lambda: after_convolution(nn.MaxPool2d(2)), (3, 40, 40), 2),
    "gelu": (lambda: nn.Sequential(nn.Linear(4, 512), nn.GELU()), (100, 4), 2),
    "attention": (lambda: Attention(4, 192), (60, 4), 18),
    "lstm": (lambda: Lstm(16, 16, batch_first=True), (7, 16), 18),
}


def straddling(name, workers, hooked=False):
    """A step in which worker 0 alone is above the threshold."""
    build, shape, rows = STRADDLING[name]

    def step(model, scale, shift, x):
        loss = (model(x) * scale + shift).sin().mean() * 100
        grads = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        loss.backward()
        return grads

    def make():
        model, x = build(), torch.randn(rows * workers + 1, *shape, requires_grad=True)
        for parameter in model.parameters() if hooked else ():
            parameter.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
            parameter.register_post_accumulate_grad_hook(lambda p: p.grad.square_() is None or None)
            parameter.grad = torch.ones_like(parameter)
        return step, model, *(torch.ones((), requires_grad=True) for _ in range(2)), x

    check(make, workers, "third" if name == "zero skipping" else "first", lowered=False)


@pytest.mark.parametrize("name", STRADDLING)
def test_a_batch_may_straddle_each_threshold(name, workers):
    straddling(name, workers)


@pytest.mark.parametrize("name", ["layout", "linear", "lstm"])
def test_gradient_hooks_see_the_true_gradient_where_the_graphs_differ(name, workers):
    straddling(name, workers, hooked=True)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(16, 2)
        self.filters = [torch.full((64, 1, 5, 5), 0.1, requires_grad=True) for _ in range(2)]
        self.biases = [torch.zeros(64, requires_grad=True) for _ in range(2)]

    def forward(self, x):
        first, second = (F.conv2d(x, *own) for own in zip(self.filters, self.biases, strict=True))
        return self.out(F.pad(first.sin() + second.square(), (2, 2)))


def test_equal_tensors_that_are_no_parameters_get_their_own_gradients(workers):
    def make():
        x = torch.rand(2 * workers + 1, 1, 16, 16)
        return lambda model, x: model(x).mean().backward(), Functional(), x

    check(make, workers, "first", lowered=False)


def test_whole_batches_of_different_sizes_average_each_parameter(workers):
    def step(model, loader):
        with forcing.forced("first", lowered=False):
            for x in loader:
                model(x).sin().mean().backward()

    torch.manual_seed(0)
    plain, ours = (nn.Conv2d(1, 64, 5, padding=2) for _ in range(2))
    ours.load_state_dict(plain.state_dict())
    batches = [torch.rand(3 - (rank > 0), 1, 16, 16) for rank in range(workers)]
    loader = torch.utils.data.DataLoader(batches, None)
    nano_accel.accelerate(step, num_processes=workers, split_batches=False)(ours, loader)
    step(plain, loader)
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad / workers)


def _fail(*args, **kwargs):
    raise IndexError("a bug")


def _break(where):
    """Until the forcing ends."""
    place = (forcing.linear, "gemm_dtype") if where == "selection" else (forcing.gemm, "matrix")
    forcing._in_force.enter_context(forcing.patched(*place, _fail))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("where", ["selection", "kernel"])
def test_a_bug_in_a_kernel_shows_in_the_report_and_fails_the_tests(where, processes):
    def check_broken():
        def make():
            return lambda model, x: model(x).sum().backward(), nn.Linear(8, 8), torch.randn(8, 8)

        with forcing.forced("first", processes):
            _break(where) if processes == 1 else forcing.in_workers(processes, _break, where)
            return oracle.check(make, processes, dtype=torch.float32, tolerance=2e-4, shared=False)

    with pytest.warns(
        nano_accel.NanoAccelWarning, match="kernel failed.*linear.*IndexError: a bug"
    ):
        report = check_broken()
    assert report.failed == {"linear": "IndexError: a bug"}
    assert "failed    our linear: IndexError: a bug" in str(report)
    assert any(action == "error" and "kernel" in str(text) for action, text, *_ in warnings.filters)
    if processes == 1:
        with pytest.raises(nano_accel.NanoAccelWarning, match="kernel failed"):
            check_broken()
