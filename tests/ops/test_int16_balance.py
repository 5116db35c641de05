"""With 64 threads, no thread of the fused kernels has over 1.5 times the mean work in int16."""

import pytest
import torch
from operators import image

from benchmarks.studies import balance
from nano_accel.ops import attention
from nano_accel.ops.convolution import Convolution
from nano_accel.ops.convolution_algorithms import ConvShape, Int16Winograd, Side

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("kernels")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return balance.counting_library(tmp_path_factory.mktemp("balance") / "library.so")


def assert_even(library, forward):
    torch.manual_seed(0)
    with balance.counting(library, 64) as kernels:
        forward().square().sum().backward()
    found = {name: work.imbalance(64) for name, work in kernels.items() if work.parallel}
    assert len(found) == 2
    assert max(found.values()) <= 1.5, found


@pytest.mark.parametrize(
    ("inputs", "out", "size"), [(32, 64, 32), (32, 80, 14), (128, 128, 14), (512, 512, 4)]
)
def test_winograds_threads_share_its_work(library, inputs, out, size):
    side = Side.of(size, 3, 1, 1, 1, 1)
    shape = ConvShape(16, inputs, out, side, side, False)
    weight = torch.randn(out, inputs, 3, 3, requires_grad=True)
    assert_even(
        library, lambda: Convolution.apply(Int16Winograd, shape, image(*shape.input), weight, None)
    )


@pytest.mark.parametrize(("shape", "causal"), [((8, 3, 197, 64), False), ((1, 8, 512, 64), True)])
def test_attentions_threads_share_its_work(library, shape, causal):
    x, options = torch.randn(shape, requires_grad=True), attention._Options(causal, 0.125, 0.0)
    assert_even(library, lambda: attention._as_flash(attention._Int16Fused, options, x, x, x, None))
