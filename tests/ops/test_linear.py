import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=200)
@given(data=st.data(), bias=st.booleans())
def test_it_behaves_as_pytorchs(data, bias):
    rows = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    inputs, out = (data.draw(st.integers(2, 70)) for _ in range(2))
    shapes = [(*rows, inputs), (out, inputs), (out,)][: 2 + bias]
    case = data.draw(operators.cases(shapes, special=(0, 1, -1), through_data=(0, 1)))
    operators.assert_as_pytorch(lambda *operands: F.linear(*operands), case)


@pytest.mark.parametrize("turn", ["first", "second", "third"])
def test_its_result_may_be_added_to_a_transposed_input_in_place(turn):
    case = operators.Case([(4, 8, 6), (8, 8)], turn)
    operators.assert_as_pytorch(lambda x, weight: (y := x.mT).add_(F.linear(y, weight)), case)


@pytest.mark.parametrize(
    "operands",
    [
        (torch.ones(8, 7), torch.ones(8, 8)),
        (torch.ones(8, 8).double(), torch.ones(8, 8)),
        (torch.ones(8, 8), torch.ones(8, 8), torch.ones(7)),
        (torch.ones(()), torch.ones(8, 8)),
        (torch.ones(8, 8), torch.ones(2, 8, 8)),
    ],
)
def test_bad_arguments_get_pytorchs_error(operands):
    operators.assert_same_error(F.linear, *operands)
