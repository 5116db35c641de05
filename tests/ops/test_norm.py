import copy

import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import DTYPES, assert_candidates_agree, image
from threads import using
from torch.testing import assert_close

from nano_accel.ops import norm
from nano_accel.ops.norm_stages import Stages

pytestmark = pytest.mark.usefixtures("kernels")


def images(data, channels):
    """Behind a convolution they are NHWC for us, and NCHW in plain."""
    count, *sides = (data.draw(st.integers(least, 7)) for least in (1, 2, 2))
    return [(count, 2, *sides), (channels, 2, 1, 1)]


@settings(max_examples=150)
@given(
    data=st.data(),
    channels=st.sampled_from([2, 5, 16, 24, 33]),
    affine=st.booleans(),
    mode=st.sampled_from(["training", "no statistics", "evaluation"]),
    threads=st.integers(1, 3),
)
def test_batch_norm_behaves_as_pytorchs(data, channels, affine, mode, threads):
    shapes = images(data, channels) + [(channels,)] * (2 + 2 * affine)
    case = data.draw(operators.cases(shapes, layouts=["contiguous"], constant=(2, 3)))

    def normalise(x, filters, mean, variance, *learned):
        running = (None, None) if mode == "no statistics" else (mean, variance.abs_().add_(0.5))
        training = {"training": mode != "evaluation", "momentum": 0.3, "eps": 0.01}
        output = F.batch_norm(F.conv2d(x, filters), *running, *learned, **training)
        return output + (mean + variance).view(-1, 1, 1)

    with using(threads):
        operators.assert_as_pytorch(normalise, case)


@settings(max_examples=100)
@given(
    data=st.data(),
    groups=st.integers(1, 4),
    size=st.sampled_from([2, 5, 8]),
    affine=st.booleans(),
    threads=st.integers(1, 3),
)
def test_group_norm_behaves_as_pytorchs(data, groups, size, affine, threads):
    shapes = images(data, groups * size) + [(groups * size,)] * (2 * affine)
    case = data.draw(operators.cases(shapes, layouts=["contiguous"]))

    def normalise(x, filters, *learned):
        return F.group_norm(F.conv2d(x, filters), groups, *learned, eps=0.01)

    with using(threads):
        operators.assert_as_pytorch(normalise, case)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 3),
        lambda x: F.group_norm(x, 4, torch.ones(5)),
        lambda x: F.batch_norm(x, None, None),
        lambda x: F.batch_norm(x, torch.ones(16), None, training=True),
        lambda x: F.batch_norm(x, None, None, training=True, momentum=None),
        lambda x: F.batch_norm(x, None, None, torch.ones(16).double(), training=True),
    ],
)
def test_bad_arguments_get_pytorchs_error(function):
    x = torch.ones(2, 16, 6, 6).to(memory_format=torch.channels_last)
    operators.assert_same_error(function, x)


@pytest.mark.usefixtures("every_pass_applies")
@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(2, 9), st.sampled_from([16, 48]), *[st.integers(2, 12)] * 2),
    affine=st.booleans(),
    running=st.booleans(),
    threads=st.integers(1, 3),
    dtype=DTYPES,
)
def test_our_batch_norm_is_batch_norm(shape, affine, running, threads, dtype):
    torch.manual_seed(0)
    learned = [torch.randn(shape[1], requires_grad=True) if affine else None for _ in range(2)]
    kept = [torch.rand(shape[1]) if running else None for _ in range(2)]
    x, own = image(*shape, dtype=dtype), copy.deepcopy(kept)
    candidates = norm.batch_norm_candidates(x, *own, *learned, True, 0.3)
    plain = {"PyTorch": lambda *_: F.batch_norm(x, *kept, *learned, True, 0.3)}
    with using(threads):
        assert_candidates_agree(
            candidates._replace(implementations=plain | candidates.implementations), dtype
        )
    assert_close(own, kept)


@pytest.mark.usefixtures("every_pass_applies")
def test_a_large_mean_does_not_swallow_the_variance():
    x = image(64, 16, 20, 20).detach() + 3000
    exact = torch.var_mean(x.double(), (0, 2, 3), correction=0)[::-1]
    assert_close(Stages(x.shape).statistics(x)[0], torch.stack(exact).float(), rtol=1e-5, atol=0)
