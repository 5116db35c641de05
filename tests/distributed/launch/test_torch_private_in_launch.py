"""Pins the private PyTorch names that sending objects to workers relies on."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from nano_accel.system import torch_private


def test_hook_tables_carry_both_kinds_of_hook_to_another_tensor():
    first, second, calls = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    assert torch_private.hook_tables(first) == [None, None]
    first.register_hook(lambda gradient: gradient * 2)
    first.register_post_accumulate_grad_hook(calls.append)
    torch_private.set_hook_tables(second, torch_private.hook_tables(first))
    second.sum().backward()
    assert second.grad == 2 and calls[0] is second


def test_a_loader_keeps_its_persistent_processes_in_one_attribute():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert vars(loader)[torch_private.LOADER_ITERATOR] is None
    assert iter(loader) is vars(loader)[torch_private.LOADER_ITERATOR]


def test_only_a_subclass_that_runs_operators_overrides_dispatch():
    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return NotImplemented

    assert [torch_private.overrides_dispatch(kind) for kind in (Tagged, Wrapper)] == [False, True]
