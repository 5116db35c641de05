import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=100)
@given(data=st.data(), size=st.integers(2, 4), stride=st.integers(1, 3), padding=st.integers(0, 1))
def test_it_behaves_as_pytorchs(data, size, stride, padding):
    shape = data.draw(st.integers(1, 3)), 16, *(data.draw(st.integers(5, 9)) for _ in range(2))
    case = data.draw(operators.cases([shape], layouts=("nhwc", "nhwc", "contiguous")))
    operators.assert_as_pytorch(lambda x: F.max_pool2d(x, size, stride, padding), case)


@pytest.mark.parametrize("window", [(9,), (2, 0), (2, 2, 2), ((2, 2, 2),), (2, -1)])
def test_bad_arguments_get_pytorchs_error(window):
    x = torch.ones(2, 16, 6, 6).to(memory_format=torch.channels_last)
    operators.assert_same_error(F.max_pool2d, x, *window)
