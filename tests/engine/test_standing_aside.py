"""Where PyTorch's own operators are watched, or run on another device, nothing is replaced."""

import copy

import forcing
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from zoo import layers

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.autotune import choices

LOOPS = [
    layers.residual_network,
    layers.attention_of_three_kinds,
    layers.lstm_with_a_residual_in_place_and_a_first_state_of_its_own,
]


def flops(model, x):
    model(x).sum().backward()
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def flops_of_backward_alone(model, x):
    loss = model(x).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return counter.get_total_flops()


def traced(model, x):
    model.eval()
    with torch.no_grad():
        model(x)
        return make_fx(lambda x: model(x))(x)(x.flip(0))


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        return output / 2 if function in (F.linear, F.conv2d) else output


def under_a_function_mode(model, x):
    with Halving():
        return model(x).detach()


def check(function, loop, processes):
    def make():
        _, model, _, loader = loop()
        return function, model, next(iter(loader))[0]

    with forcing.forced("first", processes):
        oracle.check(make, processes, shared=False, dtype=torch.float32, tolerance=2e-4)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("function", [flops, traced, under_a_function_mode])
def test_a_mode_sees_what_it_sees_in_plain(function, loop, processes):
    check(function, loop, processes)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("loop", LOOPS[:2])
def test_a_mode_around_backward_alone_sees_it_all(loop):
    check(flops_of_backward_alone, loop, 1)


@pytest.mark.usefixtures("kernels")
def test_anomaly_detection_names_pytorchs_operator():
    def function(model, x):
        with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError) as raised:
            model(x).backward(torch.full((8, 8), torch.nan))
        return str(raised.value)

    with forcing.forced("first"):
        oracle.check(lambda: (function, nn.Linear(8, 8), torch.ones(8, 8)), 1, dtype=torch.float32)


def step(model, x):
    output = model(x)
    output.sum().backward()
    return output.stride(), output.dtype, next(model.parameters()).grad.device.type


def convolutional():
    return nn.Sequential(nn.Conv2d(32, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3))


def test_a_model_on_another_device_gets_the_plain_call():
    model, x = convolutional().to("meta"), torch.ones(8, 32, 32, 32, device="meta")
    before, expected, fast = choices(), step(copy.deepcopy(model), x), accelerate(step)
    assert fast(model, x) == expected
    assert fast.report.mode == "plain: a weight is on meta, not on the CPU"
    assert (fast.report.applied, choices()) == ({}, before)
    with pytest.warns(NanoAccelWarning, match="without its flags, because a weight is on meta"):
        assert accelerate(step, num_processes=2, precision=64, sparsity=0.5)(model, x) == expected


def test_an_input_on_another_device_gets_the_plain_call():
    fast = accelerate(lambda model, x: model.to(x.device)(x).device.type)
    assert fast(nn.Linear(4, 4), torch.ones(2, 4, device="meta")) == "meta"
    assert fast.report.mode == "plain: argument 'x' is on meta, not on the CPU"


def test_a_model_that_moves_during_the_call_runs_as_in_plain():
    def function(model):
        return step(model.to("meta"), torch.ones(8, 32, 32, 32, device="meta"))

    before, fast = choices(), accelerate(function, channels_last=True)
    assert fast(convolutional()) == function(convolutional())
    assert "on meta, not the CPU" in fast.report.models["Sequential"].reason
    assert choices() == before
