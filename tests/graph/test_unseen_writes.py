"""Writes that autograd does not count: forward reads what was there, and backward what is."""

import forcing
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import gradients, learn
from torch import nn


class Subclass(torch.Tensor):
    pass


class Overwriting(nn.Linear):
    """`write` changes what the product has read, before the product's value is needed."""

    def forward(self, x):
        y = super().forward(x).tanh()
        self.write(x)
        return y


def halve(array):
    array *= 0.5


def by_numpy(model, x, _):
    array = model.weight.detach().numpy()
    return lambda _: halve(array)


def by_dlpack(model, x, _):
    array = np.from_dlpack(model.weight.detach())
    return lambda _: halve(array) if array.flags.writeable else None


def by_its_own_array(model, x, _):
    array = model.weight.detach().numpy().copy()
    model.weight = nn.Parameter(torch.from_numpy(array))
    return lambda _: halve(array)


def by_numpy_after_loading(model, x, folder):
    torch.save(model.state_dict(), path := folder / str(len([*folder.iterdir()])))
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return by_numpy(model, x, folder)


def by_a_subclass(model, x, _):
    alias = model.weight.detach().as_subclass(Subclass)
    return lambda _: alias.data.mul_(0.5)


def by_a_hook(model, x, _):
    other = torch.ones(1, requires_grad=True)
    other.register_hook(lambda grad: halve(model.weight.data))
    return lambda _: other.sum().backward()


WRITERS = {
    "numpy": by_numpy,
    "dlpack": by_dlpack,
    "its own array": by_its_own_array,
    "numpy after loading": by_numpy_after_loading,
    "subclass": by_a_subclass,
    "a hook in backward": by_a_hook,
    "inplace=1": lambda *_: lambda x: F.relu(x.data, inplace=1),
    "a size for inplace": lambda *_: lambda x: nn.Hardtanh(0.0, 0.5, 256)(x.data),
    "out": lambda *_: lambda x: torch.neg(x.data, out=x.data),
    "new data": lambda model, *_: lambda x: setattr(model.weight, "data", -model.weight.data),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_in_mid_call_does_not_reach_an_earlier_line(as_plain, name, tmp_path):
    def function(model):
        x = torch.randn(4, 8, requires_grad=True)
        model.write = WRITERS[name](model, x, tmp_path)
        return [learn(model, x)[0] for _ in range(3)], gradients(model), x.grad

    assert "graph" in as_plain(function, Overwriting(8, 8)).uses


def test_statistics_are_new_in_an_array_that_is_read_in_mid_call(as_plain):
    class Reading(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y * float(self.array.sum())

    def function(model):
        model.array = model[1].running_mean.numpy()
        return learn(model)

    assert "batch_norm" in as_plain(function, Reading(nn.Linear(8, 8), nn.BatchNorm1d(8))).operators


class Matmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight


class FrozenMatmul(Matmul):
    """PyTorch can't fold this input's rows, and saves a view of the weight."""

    def forward(self, x):
        return x.transpose(0, 1) @ self.weight.requires_grad_(False)


class Addmm(nn.Linear):
    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Scale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return (x * self.weight).tanh() * 2


def low_rank():
    return nn.Sequential(nn.Linear(16, 2, False), nn.Linear(2, 16, False))


def convolution():
    return nn.Conv2d(16, 16, 3, padding=1)


ROWS, TOKENS, IMAGES = (12, 16), (4, 16, 16), (4, 16, 6, 6)
LAYERS = {
    "linear": (ROWS, lambda: [nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)]),
    "matmul": (TOKENS, lambda: [nn.Linear(16, 16), nn.GELU(), Matmul(16, 16, False)]),
    "frozen matmul": (TOKENS, lambda: [nn.Linear(16, 16), nn.GELU(), FrozenMatmul(16, 16, False)]),
    "addmm": (ROWS, lambda: [nn.Linear(16, 16), nn.Sigmoid(), Addmm(16, 16)]),
    "low rank": (ROWS, lambda: [nn.Linear(16, 16), nn.ReLU(), low_rank()]),
    "layer norm": (TOKENS, lambda: [nn.Linear(16, 16), nn.LayerNorm(16), nn.SiLU()]),
    "scale": (IMAGES, lambda: [convolution(), nn.ReLU(), Scale(16, 1, 1)]),
    "conv1d": (TOKENS, lambda: [nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3)]),
    "conv2d": (IMAGES, lambda: [convolution(), nn.ReLU(), convolution()]),
    "batch norm": (IMAGES, lambda: [convolution(), nn.BatchNorm2d(16), nn.ReLU(), convolution()]),
    "group norm": (IMAGES, lambda: [convolution(), nn.GroupNorm(4, 16), nn.SiLU()]),
}


def write_weights(model, kept):
    for each in model.parameters():
        each.data.mul_(-0.5)


def replace_weights(model, kept):
    for each in model.parameters():
        each.data = each.data * -0.5


def write_and_replace_twice(model, kept):
    """The second new memory may have the address that the first had."""
    for change in write_weights, replace_weights, write_weights, replace_weights:
        change(model, kept)


def write_activations(model, kept):
    for each in kept:
        each.detach().numpy()[:, ::2] *= -0.5


MODES = {
    "graph": {},
    "operators": {"disable": ["graph"]},
    "workers": {"num_processes": 2, "disable": ["tuning"]},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("turn", ["first", "second"])
@pytest.mark.parametrize(
    "write", [write_weights, replace_weights, write_and_replace_twice, write_activations]
)
@pytest.mark.parametrize("name", LAYERS)
def test_backward_reads_what_was_written_after_forward(as_plain, name, write, turn, mode):
    def function(model, x):
        kept = [x]
        for layer in model if write is write_activations else ():
            layer.register_forward_hook(lambda _, inputs, output: kept.append(output))
        loss = (model(x) * 1).square().mean()
        write(model, kept)
        loss.backward()
        return gradients(model), x.grad

    shape, make = LAYERS[name]
    x = torch.randn(shape, requires_grad=True)
    with forcing.forced(turn, MODES[mode].get("num_processes", 1)):
        assert not as_plain(function, nn.Sequential(*make()), x, **MODES[mode]).failed


@pytest.mark.parametrize("name", LAYERS)
def test_an_input_and_the_weights_keep_their_addresses(as_plain, name):
    def function(model, x):
        tensors = x, *model.parameters()
        before, output = [each.data_ptr() for each in tensors], model(x)
        for each in tensors:
            each.data.mul_(2)
        return output, [each.data_ptr() for each in tensors] == before

    shape, make = LAYERS[name]
    model = nn.Sequential(Scale(shape[-1]), *make())
    as_plain(function, model, torch.randn(shape) + 1)


@pytest.mark.parametrize("disable", [(), "graph"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_products_result_is_a_view_where_plains_is(as_plain, bias, disable):
    class Copying(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x.tanh())), y.clone()

    def function(model):
        result, copy = model(torch.randn(2, 3, 8))
        result.detach().mul_(0.5)
        result.retain_grad()
        copy.sum().backward()
        return result.grad is None, model.weight.grad

    assert as_plain(function, Copying(8, 8, bias), disable=disable).operators["matmul"] == 1
