import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import ERRORS, assert_candidates_agree, image
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.ops import gelu

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=80)
@given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_it_behaves_as_pytorchs(data, shape):
    case = data.draw(operators.cases([(shape[0], 16, *shape[1:])], through_data=(0,)))
    operators.assert_as_pytorch(lambda x: F.gelu(x), case)


@pytest.mark.parametrize(("kernel", "disabled"), [("gelu", "graph"), ("run_program", ())])
def test_a_dead_unit_gives_exactly_zero(kernel, disabled):
    x = torch.linspace(-20, -4, 1 << 14, requires_grad=True)
    with forcing.forced("first"), forcing.native_calls() as seen:
        ours = accelerate(lambda layer: layer(x), disable=disabled)(operators.Layer(F.gelu))
    assert kernel in seen
    assert not ours[F.gelu(x) == 0].any()


def test_bad_arguments_get_pytorchs_error():
    operators.assert_same_error(F.gelu, torch.ones(4, 16).long())
    operators.assert_same_error(lambda x: F.gelu(x, approximate="erf"), torch.ones(4, 16))


@pytest.mark.usefixtures("every_pass_applies")
@pytest.mark.parametrize("dtype", ERRORS)
def test_gelu_is_gelu_in_either_layout(dtype):
    for x in (image(2, 16, 3, 5, dtype=dtype), torch.randn(7, 16, dtype=dtype, requires_grad=True)):
        x.data.as_strided([4], [1]).copy_(torch.tensor([0, torch.nan, -30, 30]))
        assert_candidates_agree(gelu.candidates(x), dtype)


@pytest.mark.usefixtures("every_pass_applies")
def test_gelu_is_as_exact_as_float32():
    x = torch.linspace(-20, 20, 1 << 16, requires_grad=True)
    ours, exact = gelu.candidates(x).implementations["ours"](x), F.gelu(x.double())
    assert_close(ours, exact.float(), atol=5e-7, rtol=3e-7)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, exact)), atol=5e-7, rtol=0)
