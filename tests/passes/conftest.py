import copy

import pytest
import torch

from nano_accel import accelerate, cpus
from nano_accel.kernels import (
    attention,
    convolution,
    dropout,
    gelu,
    linear,
    lstm,
    normalisation,
    pooling,
)
from nano_accel.passes import channels_last, fused
from nano_accel.tuning import Tuner


@pytest.fixture(scope="session")
def both():
    """Runs `function` on two copies of `objects` from one seed: plain, then accelerated.

    Gives both results, and checks that both runs leave the generator in one state.
    """

    def run(function, *objects, **flags):
        results, states = [], []
        for each in (function, accelerate(function, **flags)):
            arguments = copy.deepcopy(objects)
            torch.manual_seed(1)
            results.append(each(*arguments))
            states.append(torch.get_rng_state())
        assert torch.equal(*states)
        return results

    return run


@pytest.fixture(scope="module")
def every_pass_applies():
    """A CPU with every precision, on which any layer counts as large, and our kernels win."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpus, "has_native", lambda dtype: True)
        for kernel in (attention, channels_last, convolution, linear, lstm):
            patch.setattr(kernel, "_FEWEST_PRODUCTS", 1)
        for kernel in (dropout, gelu, normalisation, pooling):
            patch.setattr(kernel, "_FEWEST_VALUES", 1)
        patch.setattr(linear, "_NARROWEST", 2)
        patch.setattr(fused, "_SMALLEST_FOR_SGD", 0)
        patch.setattr(Tuner, "choose", lambda _, asked, ways, measure: ways["PyTorch" in ways])
        yield
