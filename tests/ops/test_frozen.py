import ctypes

import pytest
import torch
from torch import nn

from nano_accel.ops import frozen


@pytest.fixture
def layer(kernels):
    with frozen.cache.held():
        yield nn.Linear(96, 64, bias=False).requires_grad_(False)


def doubled(weight):
    return frozen.kept(weight, "doubled", weight.nbytes, lambda: weight * 2)


def settled(weight):
    *_, form, again = (doubled(weight) for _ in range(4))
    assert form is again is not None
    return form


def test_a_form_is_kept_for_each_key_and_view(layer):
    form, transposed = settled(layer.weight), settled(layer.weight.t())
    assert doubled(layer.weight.detach()) is form
    assert torch.equal(transposed, form.t())
    assert frozen.kept(layer.weight, "other", 1, lambda: layer.weight * 3) is None


CHANGES = {
    "in place": lambda layer: layer.weight[3, 5].add_(1),
    "data": lambda layer: layer.weight.data[3, 5].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(64, 96)),
    "numpy": lambda layer: layer.weight.numpy().__setitem__((3, 5), 7),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight)[3, 5].add_(1),
    "state": lambda layer: layer.load_state_dict({"weight": torch.randn(64, 96)}),
    "native": lambda layer: ctypes.memset(layer.weight.data_ptr() + 20, 0, 4),
    "storage": lambda layer: layer.weight.untyped_storage().__setitem__(23, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(layer, change):
    before = settled(layer.weight)
    CHANGES[change](layer)
    assert doubled(layer.weight) is None
    assert torch.equal(doubled(layer.weight), layer.weight * 2)
    assert not torch.equal(before, layer.weight * 2)


def test_a_write_to_any_value_through_an_address_from_before_is_noticed(layer):
    weight = torch.randn(40, 50)[1:, 3:]
    address = weight.data_ptr()
    for row, column in torch.ones_like(weight).nonzero().tolist():
        settled(weight)
        ctypes.c_uint32.from_address(address + 4 * (50 * row + column)).value ^= 1 << column % 32
        assert doubled(weight) is None


def test_a_weight_that_keeps_changing_takes_no_room(layer):
    for _ in range(3):
        assert frozen.kept(layer.weight.mul_(0.9), "copy", 1, layer.weight.clone) is None


def test_the_room_is_bounded_and_comes_back_with_the_weight(layer, monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_BYTES", layer.weight.nbytes)
    first = torch.randn(64, 96)
    form = settled(first)
    for _ in range(3):
        assert doubled(first) is form
        assert frozen.kept(layer.weight, "copy", first.nbytes, layer.weight.clone) is None
    del first
    assert frozen.kept_bytes() == 0


def test_a_form_that_is_no_longer_asked_for_gives_way(layer, monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_BYTES", layer.weight.nbytes)
    settled(first := torch.randn(64, 96))
    settled(layer.weight)
    assert frozen.kept_bytes() == first.nbytes


def test_nothing_outlives_the_call(kernels):
    weight = torch.randn(64, 96)
    with frozen.cache.held():
        settled(weight)
    assert frozen.kept_bytes() == 0
    assert doubled(weight) is doubled(weight) is None
