import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import DTYPES, assert_candidates_agree, image
from threads import using

from nano_accel.ops import pooling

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


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=80)
@given(
    sides=st.tuples(st.integers(5, 12), st.integers(5, 12)),
    size=st.integers(2, 5),
    stride=st.none() | st.integers(1, 6),
    padding=st.integers(0, 2),
    special=st.sampled_from([0.0, -torch.inf, torch.inf, torch.nan]),
    dtype=DTYPES,
)
def test_pooling_breaks_ties_as_pytorch_does(sides, size, stride, padding, special, dtype):
    torch.manual_seed(0)
    x = image(3, 32, *sides, dtype=dtype)
    x.data.masked_fill_(x < 0.3, special)
    assert_candidates_agree(pooling.candidates(x, size, stride, min(padding, size // 2)), dtype)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=80)
@given(
    channels=st.sampled_from([3, 16, 27]),
    sides=st.tuples(st.integers(4, 12), st.integers(4, 12)),
    size=st.sampled_from([(2, 2), (3, 3), (1, 2), (4, 3)]),
    stride=st.sampled_from([None, 1, 2, (3, 2)]),
    padded=st.booleans(),
    ceil_mode=st.booleans(),
    counts_padding=st.booleans(),
    threads=st.sampled_from([1, 2, 5]),
)
def test_any_window_and_channel_count_gives_pytorchs_result(
    channels, sides, size, stride, padded, ceil_mode, counts_padding, threads
):
    torch.manual_seed(0)
    x, window = image(2, channels, *sides), (size, stride, [n // 2 * padded for n in size])
    for function, find, options in [
        (F.max_pool2d, pooling.candidates, (*window, 1, ceil_mode)),
        (F.avg_pool2d, pooling.average_candidates, (*window, ceil_mode, counts_padding)),
    ]:
        candidates = find(x, *options)
        if candidates is None:
            assert function is F.avg_pool2d
            assert ceil_mode or (padded and not counts_padding)
            continue
        with using(threads):
            assert_candidates_agree(candidates, torch.float32)
        outputs = candidates.implementations["ours"](x), function(x, *options)
        # With a graph, the gradient is PyTorch's operator's.
        grads = [torch.autograd.grad(y.square().sum(), x, create_graph=True) for y in outputs]
        torch.testing.assert_close(*grads)
