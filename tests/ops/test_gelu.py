import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=80)
@given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_it_behaves_as_pytorchs(data, shape):
    case = data.draw(operators.cases([(shape[0], 16, *shape[1:])], through_data=(0,)))
    operators.assert_as_pytorch(lambda x: F.gelu(x), case)


def test_a_dead_unit_gives_exactly_zero():
    x = torch.linspace(-20, -4, 1 << 14, requires_grad=True)
    with forcing.forced("first"), forcing.native_calls() as seen:
        ours = accelerate(lambda layer: layer(x))(operators.Layer(F.gelu))
    assert "gelu" in seen
    assert not ours[F.gelu(x) == 0].any()


def test_bad_arguments_get_pytorchs_error():
    operators.assert_same_error(F.gelu, torch.ones(4, 16).long())
    operators.assert_same_error(lambda x: F.gelu(x, approximate="erf"), torch.ones(4, 16))
