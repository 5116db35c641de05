"""Activation checkpointing keeps the graph, its saving of memory, and all that plain does."""

import contextlib
import functools
import gc
import weakref

import forcing
import pytest
import torch
import torch.nn.functional as F
from models import gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, set_checkpoint_early_stop

from nano_accel import accelerate
from nano_accel.graph.rerun import Rerun
from nano_accel.system import native_library
from nano_accel.system.patching import collector_paused

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 2).tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 / (ctx.saved_tensors[0] * 2).cosh().square()


def unchanged(block, x):
    return x


class Block(nn.Module):
    """`between` is given the block and a value from its middle."""

    def __init__(self, between=unchanged):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.statistics, self.spectral = nn.BatchNorm1d(6), nn.Linear(16, 16)
        nn.utils.parametrizations.spectral_norm(self.spectral)
        self.between, self.kept, self.started, self.ended = between, [], 0, 0

    def forward(self, x):
        self.started += 1
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (6, 8)).transpose(1, 2).chunk(3, 1)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1).transpose(1, 2).flatten(2)
        x = self.between(self, x + F.dropout(y, 0.2))
        x = x + self.down(F.gelu(self.up(x)))
        self.ended += 1
        return x


class Stack(nn.Module):
    def __init__(self, between=unchanged, **options):
        super().__init__()
        self.first, self.options = nn.Linear(16, 16), {"use_reentrant": False} | options
        self.blocks = nn.ModuleList(Block(between) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, **self.options)
        return x.tanh()


def loss_of(model):
    return model(torch.randn(3, 6, 16)).square().sum()


def left_by(model):
    blocks = [(b.started, b.ended, [x.detach() for x in b.kept]) for b in model.blocks]
    return gradients(model), [*model.buffers()], blocks


def learn(model):
    for _ in range(2):
        (loss := loss_of(model)).backward()
    return loss, left_by(model)


def keeping(block, x):
    block.kept.append(x)
    return x


def reading_in(parity):
    def read(block, x):
        if block.started % 2 == parity:
            block.kept.append(torch.tensor(x.detach().mean().item()))
        return x

    return read


def hooked(block, x):
    if x.requires_grad:
        x.register_hook(lambda grad: block.kept.append(grad) or grad * 2)
    return x


def without_gradient(block, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale


def dropping_rows(block, x):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(0.7).div_(0.7)


BETWEEN = {
    "nothing": unchanged,
    "a kept value": keeping,
    "a read in the first run": reading_in(1),
    "a read in the second run": reading_in(0),
    "a hook": hooked,
    "no_grad": without_gradient,
    "a draw of PyTorch's": dropping_rows,
    "a change in place": lambda block, x: x.relu_(),
    "running statistics": lambda block, x: block.statistics(x),
    "a weight that changes in each run": lambda block, x: block.spectral(x),
    "a tensor that changes in each run": lambda block, x: x * torch.full([16], block.started / 2),
    "a function without a rule": lambda block, x: x.cumprod(1).tanh(),
    "one on a weight alone": lambda block, x: x * block.norm.weight.cumprod(0),
    "a custom function": lambda block, x: Doubling.apply(x),
    "memory of NumPy's": lambda block, x: x * torch.from_numpy(torch.ones(16).numpy()),
    "a checkpoint": lambda block, x: checkpoint(block.norm, x, use_reentrant=False),
    "a reentrant checkpoint": lambda block, x: checkpoint(block.norm, x, use_reentrant=True),
}


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("between", BETWEEN)
def test_both_runs_do_what_plains_do(as_plain, between, reentrant):
    assert not as_plain(learn, Stack(BETWEEN[between], use_reentrant=reentrant)).failed


CHANGING = ["nothing", "a weight that changes in each run", "a tensor that changes in each run"]


@pytest.mark.parametrize("preserves", [True, False])
@pytest.mark.parametrize("between", CHANGING)
def test_a_second_run_that_is_cut_sees_what_has_changed(as_plain, between, preserves):
    def read_and_change(block, x):
        return BETWEEN[between](block, reading_in(0)(block, x))

    as_plain(learn, Stack(read_and_change, preserve_rng_state=preserves))


@pytest.mark.parametrize("preserves", [True, False])
@pytest.mark.parametrize("between", CHANGING)
def test_one_after_the_call_sees_it_too(between, preserves):
    results = []
    for function in (loss_of, accelerate(loss_of)):
        torch.manual_seed(0)
        function(model := Stack(BETWEEN[between], preserve_rng_state=preserves)).backward()
        results.append((left_by(model), torch.rand(1)))
    assert_close(*results, atol=2e-5, rtol=2e-4)


@both_kinds
@pytest.mark.parametrize("flags", [{}, {"precision": "bf16"}, {"precision": "auto"}], ids=str)
def test_our_kernels_run_forward_again_and_backward(reentrant, flags):
    def train(model):
        loss = loss_of(model)
        with forcing.native_calls() as seen:
            loss.backward()
        return seen

    fast = accelerate(train, **flags)
    assert fast(Stack(use_reentrant=reentrant)) >= {"attention_forward", "attention_backward"}
    assert not fast.report.failed


def test_a_function_is_computed_twice_and_no_more():
    model = Stack()
    with torch.profiler.profile() as profile:
        accelerate(lambda: loss_of(model).backward())()
    counts = {each.key: each.count for each in profile.key_averages()}
    assert counts["_Linear"] == 1 + 2 * 2 * 3 and counts["_LinearBackward"] == 1 + 2 * 3


def test_a_last_product_is_not_computed_again_as_in_plain():
    def train(model):
        loss, names = loss_of(model), []
        with native_library.intercepted(
            lambda call, *given: names.append(given[0]) or call(*given)
        ):
            loss.backward()
        return sum("gemm" in name for name in names)

    # In each block, two again and two for each of its three layers. And the first layer's one.
    assert accelerate(train)(Stack()) == 2 * (2 + 2 * 3) + 1


def twice(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()
    return left_by(model)


def to_the_second_order(model):
    (slope,) = torch.autograd.grad(loss_of(model), model.first.weight, create_graph=True)
    slope.square().mean().backward()
    return left_by(model)


def to_the_end(model):
    with set_checkpoint_early_stop(False):
        return learn(model)


def under_autocast_that_is_off(model):
    with torch.autocast("cpu", enabled=False):
        return learn(model)


@pytest.mark.parametrize(
    "use", [twice, to_the_second_order, to_the_end, under_autocast_that_is_off]
)
@pytest.mark.parametrize("between", ["nothing", "a read in the first run"])
def test_every_use_of_autograd_is_plains(as_plain, use, between):
    as_plain(use, Stack(BETWEEN[between]))


@both_kinds
def test_new_masks_are_drawn_if_the_state_is_not_preserved(as_plain, reentrant):
    as_plain(learn, Stack(preserve_rng_state=False, use_reentrant=reentrant))


@both_kinds
def test_a_sequence_of_convolutions_gains_too(as_plain, reentrant):
    class Convolutions(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential([*self], 3, x, use_reentrant=reentrant)

    def train(model):
        model(torch.randn(2, 16, 8, 8, requires_grad=True)).square().mean().backward()
        return gradients(model)

    layers = (nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.SiLU())
    report = as_plain(train, Convolutions(*layers * 2, *(nn.Identity() for _ in range(3))))
    assert report.operators["convolution"] == 4


@both_kinds
@pytest.mark.parametrize("precision", [None, "auto"])
def test_backward_may_come_after_the_call(reentrant, precision):
    results = []
    for function in (loss_of, accelerate(loss_of, precision=precision)):
        torch.manual_seed(0)
        function(model := Stack(use_reentrant=reentrant)).backward()
        results.append((left_by(model), torch.rand(1)))
    assert_close(*results, atol=2e-5, rtol=2e-4)


def test_an_input_that_is_changed_before_backward_raises():
    class Changing(Stack):
        def forward(self, x):
            x = self.first(x)
            y = checkpoint(self.blocks[0], x, use_reentrant=False)
            return y * x.add_(1)

    for function in (learn, accelerate(learn)):
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            function(Changing())


def test_an_error_inside_leaves_what_was_kept_computed(as_plain):
    def failing(block, x):
        block.kept.append(x)
        raise KeyError

    def train(model):
        with contextlib.suppress(KeyError):
            loss_of(model)
        return left_by(model)

    as_plain(train, Stack(failing))


def tensor_bytes():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum({x.data_ptr(): x.nbytes for x in tensors}.values())


def test_only_each_functions_input_is_kept_until_backward(monkeypatch):
    def train(model):
        with collector_paused():
            before, x = tensor_bytes(), torch.randn(300, 6, 16)
            loss = model(x).sum()
            between, alive = tensor_bytes() - before, [each() for each in reruns]
            assert len(alive) == 2 and all(alive)
            del alive
            loss.backward()
            return between / x.nbytes, [each() for each in reruns]

    def noting(rerun, *args):
        reruns.append(weakref.ref(rerun))
        make(rerun, *args)

    reruns, make = [], Rerun.__init__
    monkeypatch.setattr(Rerun, "__init__", functools.partialmethod(noting))
    inputs, alive = accelerate(train)(Stack())
    assert inputs < 5.2 and alive == [None, None]  # and the output, before and after its tanh
