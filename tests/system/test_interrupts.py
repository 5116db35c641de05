"""Wherever in a call a signal comes, nothing of ours stays behind."""

import gc
import itertools
import signal
import sys
import threading

import forcing
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import nano_accel
from nano_accel import accelerate
from nano_accel.system import interrupts, torch_private


def everything_patched(model, optimizer):
    owners = torch, F, torch.autograd, torch.Tensor, DataLoader, type(iter(DataLoader([]))).__base__
    owners += nn.Module, torch.optim.Adam, threading.Thread
    return (
        [dict(vars(owner)) for owner in owners],
        [sorted(vars(module)) for module in model.modules()],
        [group["fused"] for group in optimizer.param_groups],
        torch_private.global_step_hooks(),
        torch_private.function_modes(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


def train(model, optimizer):
    nano_accel.setup(nn.Linear(1, 1))
    model(torch.ones(2, 4, 16)).sum().backward()
    optimizer.step()


def interrupted(function, args, number, moment):
    """Sends the signal at that function call or return. False if the call has fewer."""
    count = itertools.count()

    def profile(frame, event, argument):
        # Python handles signals as a function starts, and after a built-in one has returned.
        if event in ("call", "c_return") and next(count) == moment:
            sys.setprofile(None)
            signal.raise_signal(number)

    try:
        sys.setprofile(profile)
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(count) > moment


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_moment_leaves_nothing_behind(number, request):
    usual = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, usual))
    model = nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
    args, fast = (model, torch.optim.Adam(model.parameters())), accelerate(train)
    with forcing.forced("first"):
        fast(*args)
        before = everything_patched(*args)
        for moment in itertools.count(number, 41):
            was_sent = interrupted(fast, args, number, moment)
            torch.set_grad_enabled(True)  # PyTorch's own step can be caught with it off
            gc.collect(0)
            assert everything_patched(*args) == before, moment
            if not was_sent:
                break
    assert moment > 5000
    layer = nn.Linear(8, 8)
    accelerate(lambda layer: None, sparsity=0.5)(layer)
    assert (layer.weight == 0).sum() == 32


def test_the_function_sees_its_own_handlers_and_may_change_them(request):
    def function():
        return signal.getsignal(signal.SIGINT), signal.signal(signal.SIGTERM, print)

    expected = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, expected[1]))
    assert accelerate(function)() == expected
    assert signal.getsignal(signal.SIGTERM) is print


def test_a_second_ctrl_c_does_not_wait():
    def stuck():
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            survived.append(1)

    survived = []
    with pytest.raises(KeyboardInterrupt):
        interrupts.held(stuck)
    assert survived == [1]
