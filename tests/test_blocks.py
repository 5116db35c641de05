"""`with accelerate(...)`."""

import itertools
import signal
import sys

import forcing
import oracle
import pytest
import torch
from torch import nn
from zoo import layers

from nano_accel import ConfigError, accelerate


@pytest.mark.usefixtures("kernels")
def test_a_block_does_what_the_decorator_does():
    def in_a_block(function):
        def run(*args):
            with accelerate() as run.report:
                return function(*args)

        return run

    with forcing.forced("first"):
        outcomes = [
            oracle.outcome(layers.residual_network, wrap, torch.float32)
            for wrap in (accelerate, in_a_block)
        ]
    (expected, decorated), (found, block) = outcomes
    oracle.assert_same(found, expected, 0)
    assert block.report.operators == decorated.report.operators != {}
    assert block.report.steps == decorated.report.steps and block.report.seconds > 0


def test_an_exception_passes_and_the_flags_end():
    model, fast = nn.Linear(2, 2), accelerate(precision=64)
    for _ in range(2):
        with pytest.raises(KeyError), fast:
            assert model(torch.ones(2)).dtype is torch.float64
            raise KeyError
        assert model(torch.ones(2)).dtype is torch.float32


def test_a_block_inside_a_block_is_part_of_it():
    with accelerate(precision=64), accelerate(precision=32) as inner:
        assert nn.Linear(2, 2)(torch.ones(2)).dtype is torch.float64
    assert inner.mode.startswith("part of")


@pytest.mark.parametrize("flags", [{"auto_lr": True}, {"split_batches": False}])
def test_whole_batches_need_a_function(flags):
    block = accelerate(num_processes=2, **flags)
    with pytest.raises(ConfigError, match="(?s)Whole-batch mode.*in a function"), block:
        pytest.fail("the block ran")


def test_ctrl_c_as_a_block_begins_leaves_nothing_behind():
    def profile(frame, event, argument):
        if event == "call" and next(count) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    before, block = nn.Module.__call__, accelerate()
    for moment in itertools.count(0, 7):
        count = itertools.count()
        try:
            sys.setprofile(profile)
            with block:
                sys.setprofile(None)
                break
        except KeyboardInterrupt:
            assert nn.Module.__call__ is before, moment
    assert moment > 100
