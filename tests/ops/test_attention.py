import contextlib

import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import DTYPES, assert_candidates_agree
from torch.nn.attention import SDPBackend, sdpa_kernel

from nano_accel.ops import attention

pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=250)
@given(
    data=st.data(),
    width=st.sampled_from([6, 16]),
    mask=st.sampled_from([None, None, "causal", "causal", "flags", "added", "learned"]),
    dropout=st.sampled_from([0.0, 0.0, 0.0, 0.3]),
    math_only=st.sampled_from([False, False, False, True]),
)
def test_it_behaves_as_pytorchs(data, width, mask, dropout, math_only):
    queries, keys = (data.draw(st.integers(2, 24)) for _ in range(2))
    shapes = [(2, 3, length, width) for length in (queries, keys, keys)]
    shapes += [(2, 1, queries, keys)] * (mask in ("flags", "added", "learned"))
    constant = () if mask == "learned" else (3,)
    case = data.draw(operators.cases(shapes, special=(0, 1, 2, -1), constant=constant))

    def attend(query, key, value, given=None):
        given = given > 0 if mask == "flags" else given
        with sdpa_kernel(SDPBackend.MATH) if math_only else contextlib.nullcontext():
            return F.scaled_dot_product_attention(
                query, key, value, given, dropout, is_causal=mask == "causal"
            )

    operators.assert_as_pytorch(attend, case)


@pytest.mark.parametrize("turn", ["first", "second"])
def test_a_nan_in_a_future_key_does_not_reach_earlier_positions(turn):
    def attend(query, key, value):
        key = key.index_fill(2, torch.tensor([19]), torch.nan)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, :19]

    operators.assert_as_pytorch(
        attend, operators.Case([(2, 2, 20, 16)] * 3, turn, frozen=(0, 1, 2))
    )


@pytest.mark.parametrize(
    "others",
    [
        (torch.ones(5, 4),),
        (torch.ones(5, 5).long(),),
        (torch.ones(5, 5).bfloat16(),),
        (None, 1.5),
    ],
)
def test_bad_arguments_get_pytorchs_error(others):
    operators.assert_same_error(
        F.scaled_dot_product_attention, *torch.ones(3, 2, 2, 5, 16), *others
    )


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=60)
@given(
    lengths=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    width=st.sampled_from([14, 16, 48]),
    mask=st.sampled_from([None, "causal", "flags", "added"]),
    scale=st.none() | st.just(0.3),
    heads_last=st.booleans(),
    dtype=DTYPES,
)
def test_each_form_of_attention_is_attention(lengths, width, mask, scale, heads_last, dtype):
    torch.manual_seed(0)

    def heads(length):
        rows = torch.randn(2, length, 3, width, dtype=dtype).transpose(1, 2)
        return (rows if heads_last else rows.contiguous()).requires_grad_()

    flags = torch.rand(2, 1, *lengths) < 0.6
    flags[0, 0, 0] = False  # a row that may look at nothing
    given = {"flags": flags, "added": torch.randn(lengths, dtype=dtype)}.get(mask)
    query, key, value = map(heads, (*lengths, lengths[1]))
    assert_candidates_agree(
        attention.candidates(query, key, value, given, is_causal=mask == "causal", scale=scale),
        dtype,
    )
