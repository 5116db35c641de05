import operators
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=120)
@given(
    data=st.data(),
    layers=st.integers(1, 2),
    sides=st.integers(1, 2),
    bias=st.booleans(),
    batch_first=st.booleans(),
)
def test_it_behaves_as_pytorchs(data, layers, sides, bias, batch_first):
    steps, count, inputs = (data.draw(st.integers(2, 5)) for _ in range(3))
    shapes = [(count, steps, inputs) if batch_first else (steps, count, inputs)]
    shapes += [(layers * sides, count, 16)] * 2
    for size in [inputs] * sides + [16 * sides] * sides * (layers - 1):
        shapes += [(64, size), (64, 16), *[(64,)] * 2 * bias]
    case = data.draw(operators.cases(shapes, through_data=(3, 4)))
    case.layouts = (*case.layouts[:3], *["contiguous"] * len(shapes))

    def run(x, state, cell, *weights):
        return torch.lstm(x, (state, cell), weights, bias, layers, 0, True, sides > 1, batch_first)

    operators.assert_as_pytorch(run, case, 1e-3)


@pytest.mark.parametrize("x", [torch.ones(3, 2, 4).double(), torch.ones(0, 2, 4)])
def test_a_bad_input_gets_pytorchs_error(x):
    given = [torch.ones(1, 2, 16)] * 2, [torch.ones(64, 4), torch.ones(64, 16)]
    operators.assert_same_error(torch.lstm, x, *given, False, 1, 0.0, True, False, False)
