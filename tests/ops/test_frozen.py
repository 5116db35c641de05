import ctypes

import numpy as np
import pytest
import torch
from torch import nn

from nano_accel.ops import frozen
from nano_accel.system import copy_on_write, torch_private


@pytest.fixture
def layer():
    with frozen.cache.held():
        yield nn.Linear(96, 64, bias=False).requires_grad_(False)


def doubled(weight):
    return frozen.derived(weight, "doubled", lambda: weight * 2)


def settled(weight):
    doubled(weight)
    form = doubled(weight)
    assert doubled(weight) is form
    return form


def test_a_form_is_kept_for_each_key_and_view(layer):
    form, transposed = settled(layer.weight), settled(layer.weight.t())
    assert doubled(layer.weight.detach()) is form
    assert torch.equal(transposed, form.t())
    assert frozen.derived(layer.weight, "other", lambda: layer.weight * 3) is not form


def write_and_share_again(layer):
    layer.weight.data[3, 5] = 7
    copy_on_write.copy_of(layer.weight)


CHANGES = {
    "in place": lambda layer: layer.weight[3, 5].add_(1),
    "data": lambda layer: layer.weight.data[3, 5].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(64, 96)),
    "numpy": lambda layer: layer.weight.numpy().__setitem__((3, 5), 7),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight)[3, 5].add_(1),
    "state": lambda layer: layer.load_state_dict({"weight": torch.randn(64, 96)}),
    "native": lambda layer: ctypes.memset(layer.weight.data_ptr() + 20, 0, 4),
    "storage": lambda layer: layer.weight.untyped_storage().__setitem__(23, 1),
    "shared again": write_and_share_again,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(layer, change):
    before = settled(layer.weight)
    CHANGES[change](layer)
    for _ in range(3):
        assert torch.equal(doubled(layer.weight), layer.weight * 2)
    assert not torch.equal(before, layer.weight * 2)


def test_nothing_is_kept_for_a_weight_that_numpy_can_reach(layer):
    alias = layer.weight.numpy()
    for value in range(3):
        alias[3, 5] = value
        assert doubled(layer.weight)[3, 5] == 2 * value
    assert frozen.kept_bytes() == 0


def test_an_address_from_before_stays_good_and_an_overwrite_through_it_is_noticed(layer):
    address, values = layer.weight.data_ptr(), np.ones((64, 96), np.float32)
    settled(layer.weight)
    ctypes.memmove(address, values.ctypes.data, values.nbytes)
    assert doubled(layer.weight).eq(2).all()
    assert layer.weight.data_ptr() == address


def test_a_weight_that_keeps_changing_takes_no_room(layer):
    for _ in range(3):
        assert frozen.kept(layer.weight.mul_(0.9), "copy", 1, layer.weight.clone) is None


def test_the_room_is_bounded_and_comes_back_with_the_weight(layer, monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_BYTES", layer.weight.nbytes)
    first = torch.randn(64, 96)
    settled(first)
    assert doubled(layer.weight) is not doubled(layer.weight) is not doubled(layer.weight)
    del first
    settled(layer.weight)


def test_nothing_outlives_the_call():
    weight = torch.randn(64, 96)
    with frozen.cache.held():
        settled(weight)
    assert frozen.kept_bytes() == 0
    assert not torch_private.is_copy_on_write(weight)
    assert doubled(weight) is not doubled(weight)
