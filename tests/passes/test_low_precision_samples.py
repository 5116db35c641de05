"""PyTorch's own samples of each operator run lowered, whichever of their operands are products."""

import contextlib
import itertools

import pytest
import torch
from threads import using
from torch import nn

from nano_accel import accelerate
from nano_accel.system import pytree

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.filterwarnings("ignore")]
SAMPLES, MOST_VALUES = 8, 20_000
# Which of the float32 operands are lowered, by their places.
CHOICES = [range(0), range(99), range(1), range(1, 99), range(1, 2), range(2, 99)]


class Calling(nn.Module):
    def __init__(self, has_autocast):
        super().__init__()
        self.has_autocast, self.weight = has_autocast, nn.Parameter(torch.ones(1))

    def forward(self, function, arguments, dtype, lowered):
        places = itertools.count()

        def operand(tensor):
            is_lowered = tensor.dtype is torch.float32 and next(places) in lowered
            return tensor.to(dtype) if is_lowered else tensor.clone()

        args, kwargs = pytree.map_tensors(operand, arguments)
        off = torch.autocast("cpu", enabled=False)
        with contextlib.nullcontext() if self.has_autocast else off:
            return function(*args, **kwargs)


def orders_reached(model, function, arguments, dtype=torch.float32, lowered=()):
    """How many of the value, its gradient and its second derivative can be computed."""
    leaves, reached = [each for each in pytree.tensors(arguments) if each.requires_grad], 0
    with contextlib.suppress(Exception):
        found = pytree.tensors(model(function, arguments, dtype, lowered))
        for reached in (1, 2):  # noqa: B007
            if leaves and (roots := [each for each in found if each.requires_grad]):
                seeds = [torch.ones_like(each) for each in roots]
                grads = torch.autograd.grad(roots, leaves, seeds, True, True, allow_unused=True)
                found = pytree.tensors(grads)
        reached = 3
    return reached


@pytest.fixture(scope="module")
def cases():
    """Each with the different choices of operands that it has, and what float32 reaches."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    for op in (each for each in op_db if torch.float32 in each.supported_dtypes("cpu")):
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
        every = (((each.input, *each.args), each.kwargs) for each in samples)
        small = [
            each for each in every if sum(map(torch.numel, pytree.tensors(each))) < MOST_VALUES
        ]
        for arguments in small[:: len(small) // SAMPLES + 1]:
            count = sum(each.dtype is torch.float32 for each in pytree.tensors(arguments))
            choices = {frozenset(each).intersection(range(count)) for each in CHOICES}
            for function in filter(None, (op.op, op.inplace_variant)):
                plain = orders_reached(Calling(True), function, arguments)
                found.append((op.name, function, arguments, choices, plain))
    assert sum(plain == 3 for *_, plain in found) > 2000
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_autocast", [True, False])
def test_every_operator_that_runs_in_float32_runs_lowered(cases, dtype, has_autocast):
    @accelerate(precision=dtype, disable="tuning")
    def failures(model):
        return {
            name
            for name, function, arguments, choices, plain in cases
            for lowered in choices
            if orders_reached(model, function, arguments, dtype, lowered) < plain
        }

    assert failures(Calling(has_autocast)) == set()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    with using(1):
        yield
