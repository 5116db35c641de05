"""The CSR kernels and the masked Adam give what masks alone give in a plain loop."""

import contextlib
import gc
import pickle
import sys
import weakref

import forcing
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nano_accel
from nano_accel import accelerate, sparse
from nano_accel.system import native_library
from nano_accel.system.patching import patched

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("error::nano_accel.NanoAccelWarning"),
]
RIGL = {"algorithm": "rigl", "sparsity": 0.8, "update": {"freq": 3}}
ENGINES = pytest.mark.parametrize("flags", [{}, {"disable": "graph"}], ids=["graph", "functions"])


_TURNS = forcing.TURNS | {"first": ("CSR", *forcing.TURNS["first"])}


@contextlib.contextmanager
def csr_winning():
    """Gives the names of the kernels that have run and have not refused, in order."""
    seen, call = [], native_library.call

    def noting(name, *arguments):
        result = call(name, *arguments)
        seen.extend([name] * (result is not False))
        return result

    with patched(forcing, "TURNS", _TURNS), forcing.forced("first"):  # noqa: SIM117
        with patched(native_library, "call", noting):
            yield seen


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.strided = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 16, 1, 2, bias=False)
        self.first, self.second = nn.Linear(96, 40), nn.Linear(40, 40)
        self.stored_transposed = nn.Parameter(torch.randn(40, 24) / 4)

    def forward(self, x):
        x = self.strided(self.conv(x).tanh()).flatten(1)
        x = self.second(self.second(self.first(x).tanh()).tanh())
        return x @ self.stored_transposed


def loss_of(model):
    x = torch.randn(9, 16, 5, 4).contiguous(memory_format=torch.channels_last)
    return (model(x) - torch.randn(9, 24)).square().sum()


def train(model, optimizer, between=lambda model, optimizer: None, steps=4):
    grads = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        between(model, optimizer)
        loss_of(model).backward()
        grads.append([each.grad.clone() for each in model.parameters()])
        optimizer.step()
    return grads, model.state_dict(), optimizer.state_dict()["state"]


def masked_net(config=0.8):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    sparse.configure(config).attach(model, optimizer)
    return model, optimizer


def compare(function, config=0.8, **flags):
    """With the plain call. Gives the kernels that ran."""
    expected = function(*masked_net(config))
    with csr_winning() as seen:
        found = accelerate(function, **flags)(*masked_net(config))
    assert_close(found, expected, atol=2e-4, rtol=1e-3, equal_nan=True)
    return seen


@ENGINES
def test_rigl_accumulates_and_gets_a_dense_gradient_only_at_its_updates(flags):
    seen = compare(train, RIGL, **flags)
    products = 5 if flags else 6  # only the graph takes `@`
    assert seen.count("sddmm") == 3 * 2 * products
    assert seen.count("spmm") == 4 * 2 * (2 * products - 1)


def _write_weights(model, optimizer):
    model.first.weight.data[::7, ::5] += 0.1
    model.conv.weight.data += 0.01


def _write_masks(model, optimizer):
    model.first.weight_mask.data.copy_(model.first.weight_mask.roll(1, 1))
    model.second.weight_mask = model.second.weight_mask.roll(1, 0)
    model.conv.weight_mask.data.fill_(True)


def _write_state(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data += 0.01


def _keep_state_dense(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg_sq"].add_(0.01).requires_dense = True


def _write_in_a_step_hook(model, optimizer):
    optimizer.register_step_post_hook(lambda *_: model.first.weight.data.mul_(0.9))


def _finalize(model, optimizer):
    if sparse.attached(model):
        sparse.finalize(model)


@pytest.mark.parametrize(
    "between",
    [
        _write_weights,
        _write_masks,
        _write_state,
        _keep_state_dense,
        _write_in_a_step_hook,
        _finalize,
    ],
)
def test_what_is_changed_behind_our_back_counts_as_in_plain(between):
    assert "sddmm" in compare(lambda *parts: train(*parts, between, 3))


def test_a_mask_that_changes_between_forward_and_backward_decides_the_gradient():
    def run(model, optimizer):
        (loss := loss_of(model)).item()
        _write_masks(model, optimizer)
        loss.backward()
        return [each.grad for each in model.parameters()]

    assert "sddmm" in compare(run)


@pytest.mark.parametrize("penalty", ["none", "before", "after"])
def test_a_sparse_gradient_is_masked_again_only_if_another_was_added_to_it(penalty):
    def run(layer):
        loss = layer.weight.exp().sum() if penalty == "before" else 0
        loss = loss + layer(torch.randn(9, 128)).square().sum()
        (loss + (layer.weight.exp().sum() if penalty == "after" else 0)).backward()

    sparse.Static(0.9).attach(layer := nn.Linear(128, 64))
    with csr_winning() as seen:
        accelerate(run, disable="graph")(layer)
    assert "sddmm" in seen and ("apply_mask" in seen) == (penalty != "none")
    assert torch.equal(layer.weight.grad != 0, layer.weight_mask)


def test_only_the_rows_that_the_loss_reads_are_computed():
    class FirstToken(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:, 0].square().sum()

    def run(model):
        loss = model(torch.randn(16, 4, 32))
        loss.backward()
        return loss, [each.grad for each in model.parameters()]

    found, fast = [], accelerate(run)
    with csr_winning() as seen:
        for each in (run, fast):
            torch.manual_seed(0)
            model = FirstToken(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 24))
            sparse.Static(0.8).attach(model)
            found.append(each(model))
    assert_close(*found)
    assert seen.count("sddmm") == 2
    assert any("weights in" in key and "listed rows" in key for key in fast.report.tuned)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [False, True])
def test_workers_train_as_they_do_with_dense_kernels(splits):
    def run(model, optimizer, loader, turns):
        with (
            patched(sys.modules["forcing"], "TURNS", turns),
            contextlib.nullcontext() if splits else forcing.forced("first"),
            forcing.native_calls() as seen,
        ):
            return train(model, optimizer), seen

    fast = accelerate(run, num_processes=2, split_batches=splits)
    found = []
    for turns in (_TURNS, forcing.TURNS | {"never": ("CSR",)}):
        with forcing.forced("first", 2) if splits else contextlib.nullcontext():
            found.append(fast(*masked_net(RIGL), DataLoader(range(2)), turns))
    assert ["sddmm" in seen for _, seen in found] == [True, False]
    assert_close(found[0][0], found[1][0], atol=2e-4, rtol=1e-3)


def test_a_step_hooks_write_to_pruned_weights_is_undone():
    model, optimizer = masked_net()
    optimizer.register_step_post_hook(lambda *_: model.first.weight.data.add_(1))
    accelerate(train)(model, optimizer, steps=1)
    assert not model.first.weight[~model.first.weight_mask].any()


def _by_autograd_grad(model, optimizer):
    return torch.autograd.grad(loss_of(model), [*model.parameters()])


def _by_hooks(model, optimizer):
    seen = []
    for each in model.parameters():
        each.register_hook(lambda grad: seen.append(grad.norm()))
    loss_of(model).backward()
    return torch.stack(seen).sort().values


def _by_a_second_derivative(model, optimizer):
    grads = torch.autograd.grad(loss_of(model), [*model.parameters()], create_graph=True)
    return torch.autograd.grad(sum(each.square().mean() for each in grads), [*model.parameters()])


def _by_autograd_grad_inside_backward(model, optimizer):
    seen, inner, outer = [], loss_of(model), torch.ones((), requires_grad=True)
    inner.item()
    outer.register_hook(lambda _: seen.append(torch.autograd.grad(inner, model.first.weight)))
    (outer * 2).backward()
    return seen


@pytest.mark.parametrize(
    "look",
    [_by_autograd_grad, _by_hooks, _by_a_second_derivative, _by_autograd_grad_inside_backward],
)
def test_whoever_sees_a_gradient_before_it_is_masked_sees_all_of_it(look):
    seen = compare(look)
    assert "spmm" in seen and "sddmm" not in seen


@ENGINES
@pytest.mark.parametrize("transposes", [1, 2])
def test_a_view_of_the_weight_retains_its_whole_gradient(flags, transposes):
    class Viewing(nn.Linear):
        def forward(self, x):
            self.view = self.weight.t()
            self.view.retain_grad()
            return F.linear(x, self.view if transposes == 1 else self.view.t())

    def run(layer):
        layer(torch.randn(9, 20)).square().sum().backward()
        return layer.view.grad, layer.weight.grad

    found = []
    with csr_winning() as seen:
        for each in (run, accelerate(run, **flags)):
            torch.manual_seed(0)
            sparse.Static(0.8).attach(layer := Viewing(20, 20))
            found.append(each(layer))
    assert_close(*found)
    assert "spmm" in seen


@ENGINES
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_sparse_too(flags, mode):
    assert compare(mode()(lambda model, _: loss_of(model)), **flags).count("spmm") >= 5


def test_under_autocast_and_at_low_sparsity_the_products_are_dense():
    with csr_winning() as seen:
        accelerate(torch.autocast("cpu")(lambda model, _: loss_of(model).item()))(*masked_net())
    assert "spmm" not in seen + compare(train, 0.4)


def test_adam_zeroes_what_is_pruned_without_another_pass():
    model = nn.Linear(128, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def run(model, optimizer):
        model(torch.randn(3, 128)).sum().backward()
        model.weight.data += 1
        with forcing.native_calls() as seen:
            optimizer.step()
        return seen

    assert accelerate(run, sparsity=0.9)(model, optimizer) == {"adam_step"}
    assert torch.equal(model.weight != 0, model.weight_mask)


def test_nothing_enters_a_pickle_or_keeps_the_model_alive():
    def run():
        model, optimizer = masked_net()
        train(nano_accel.setup(model), optimizer, steps=1)
        gone, pickled = weakref.ref(model.first.weight), pickle.dumps(model)
        del model, optimizer
        gc.collect()
        return gone(), pickled

    with csr_winning() as seen:
        weight, pickled = accelerate(run)()
    assert "sddmm" in seen and weight is None
    assert not any(word in pickled for word in (b"sparse.execution", b"csr", b"density"))
