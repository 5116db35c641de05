import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import DTYPES
from torch.testing import assert_close

from nano_accel.ops import dropout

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


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=60)
@given(
    drawn=st.integers(0, 700),
    count=st.integers(1, 2000),
    p=st.floats(0.001, 0.999),
    order=st.permutations(range(3)),
    step=st.integers(1, 2),
    dtype=DTYPES,
)
def test_dropout_draws_the_plain_mask_and_leaves_the_plain_state(
    drawn, count, p, order, step, dtype
):
    x, found = torch.randn(count, 2, 3, dtype=dtype).permute(order)[::step], []
    for implementation in (F.dropout, dropout.dropped):
        torch.manual_seed(count)
        torch.rand(drawn)
        output = implementation(x, p)
        found.append((output, output.stride(), torch.get_rng_state()))
    assert_close(*found, atol=0, rtol=0)


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_masks_are_drawn_in_the_plain_order_in_any_layout(order):
    found = []
    for implementation in (torch.Tensor.bernoulli_, dropout.bernoulli_):
        torch.manual_seed(0)
        found.append(implementation(torch.empty_permuted((5, 6, 7), order), 0.3))
    assert torch.equal(*found)
