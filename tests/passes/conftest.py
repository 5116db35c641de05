import copy

import pytest
import torch

from nano_accel import accelerate, cpus
from nano_accel.passes import matmul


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
    """An AMD processor with every instruction set, on which any linear layer counts as large."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpus, "is_amd", lambda: True)
        patch.setattr(cpus, "has", lambda *features: True)
        patch.setattr(matmul, "_FEWEST_PRODUCTS", 1)
        patch.setattr(matmul, "_NARROWEST", 2)
        yield
