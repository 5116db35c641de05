"""Weights large enough for the kernel, whose optimizer state is not masked at every step."""

import copy

import pytest
import torch
from torch import nn

from nano_accel import optim, sparse
from nano_accel.sparse import optimizer_state, zeroing
from nano_accel.system import native_library

needs_library = pytest.mark.skipif(not native_library.loaded(), reason="no native library")
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda t: t.repeat_interleave(2, 3)[..., ::2],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("has_kernel", [False, pytest.param(True, marks=needs_library)])
def test_zeroing_is_selection_in_any_layout(dtype, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(native_library, "loaded", lambda: None)
    torch.manual_seed(0)
    mask = torch.rand(67, 61, 3, 3) > 0.5
    values = torch.randn(mask.shape).to(dtype).masked_fill(~mask, torch.nan)
    for own in LAYOUTS.values():
        for masks in LAYOUTS.values():
            assert zeroing.zero(tensor := own(values.clone()), masks(mask))
            assert torch.equal(tensor, torch.where(mask, values, 0))


@needs_library
@pytest.mark.parametrize("place", [0, 2047, 2048, 40_000])
def test_the_kernel_tells_of_a_single_stray_value_and_so_does_autograd(place):
    mask, weight = torch.arange(40_001) == 1, torch.zeros(40_001, requires_grad=True)
    weight.data[1] = 1
    loss = weight.square().sum()
    assert not zeroing.zero(weight, mask)
    loss.backward(retain_graph=True)
    weight.data[place] = 1e-30
    assert zeroing.zero(weight, mask) and torch.equal(weight, mask.float())
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def started(kind=torch.optim.Adam, config=0.5, **options):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64, bias=False)
    optimizer = kind(layer.parameters(), lr=0.01, **options)
    sparse.configure(config).attach(layer, optimizer)
    return layer, optimizer


def step(layer, optimizer, meddle=lambda layer, optimizer: None):
    optimizer.zero_grad()
    layer(torch.randn(4, 64)).square().mean().backward()
    meddle(layer, optimizer)
    optimizer.step()


def assert_masked(layer, optimizer):
    for tensor in (layer.weight, *optimizer.state[layer.weight].values()):
        assert tensor.dim() == 0 or not tensor[~layer.weight_mask].any()


OPTIONS = {
    torch.optim.SGD: {"momentum": 0.9, "nesterov": True},
    torch.optim.Adam: {"amsgrad": True, "maximize": True},
    torch.optim.AdamW: {"fused": True},
    torch.optim.RMSprop: {"momentum": 0.5, "centered": True},
    torch.optim.Adagrad: {"initial_accumulator_value": 0.1},
    optim.Lamb: {"eps": 0},
}


@pytest.mark.parametrize(
    "kind", sorted({*optimizer_state.KEEP_ZEROS, torch.optim.Adamax, torch.optim.ASGD}, key=str)
)
def test_trusting_an_optimizer_changes_no_bit(kind, monkeypatch):
    def trained():
        config = {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 4}}
        layer, optimizer = started(kind, config, weight_decay=0.1, **OPTIONS.get(kind, {}))
        for _ in range(7):
            step(layer, optimizer)
            assert_masked(layer, optimizer)
        return layer.state_dict(), optimizer.state_dict()["state"]

    trusted = trained()
    monkeypatch.setattr(optimizer_state, "KEEP_ZEROS", ())
    torch.testing.assert_close(trusted, trained(), rtol=0, atol=0)


def load_dense_state(layer, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg_sq"].fill_(1)
    optimizer.load_state_dict(state)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda layer, optimizer: layer.weight.grad.data.add_(1),
        lambda layer, optimizer: layer.weight.data.add_(1),
        lambda layer, optimizer: layer.weight_mask.data[0].fill_(False),
        lambda layer, optimizer: optimizer.state[layer.weight]["exp_avg"].data.fill_(1),
        lambda layer, optimizer: optimizer.state[layer.weight]["exp_avg_sq"].fill_(1),
        load_dense_state,
    ],
)
def test_what_the_loop_writes_to_pruned_places_is_gone_after_the_step(meddle):
    parts = started(weight_decay=0.1)
    step(*parts)
    step(*parts)
    step(*parts, meddle)
    assert_masked(*parts)


@needs_library
def test_a_step_passes_once_over_the_gradient_and_reads_the_weight(monkeypatch):
    layer, optimizer = started()
    step(layer, optimizer)
    passes, zero = [], zeroing.zero
    monkeypatch.setattr(zeroing, "zero", lambda t, mask: passes.append(t) or zero(t, mask))
    step(layer, optimizer)
    assert [*map(id, passes)] == [id(layer.weight.grad), id(layer.weight)]
