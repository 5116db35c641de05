import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=80)
@given(
    data=st.data(),
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    p=st.sampled_from([0.0, 0.1, 0.7, 1.0]),
)
def test_it_behaves_as_pytorchs(data, shape, p):
    operators.assert_as_pytorch(lambda x: F.dropout(x, p), data.draw(operators.cases([shape])), 0)


def test_bad_arguments_get_pytorchs_error():
    operators.assert_same_error(F.dropout, torch.ones(4, 16), 1.5)
    operators.assert_same_error(F.dropout, torch.ones(4, 16).long())
