"""With 64 threads, no thread of a convolution has over 1.5 times the mean work."""

import pytest
import torch
from torch import nn

from benchmarks import balance
from nano_accel import accelerate
from nano_accel.ops.convolution_algorithms import ConvShape, Side

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("kernels")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return balance.counting_library(tmp_path_factory.mktemp("balance") / "library.so")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
        (lambda: nn.Conv2d(32, 32, 3, padding=1), (16, 32, 32, 32)),
        (lambda: nn.Conv2d(512, 512, 3, padding=1), (16, 512, 4, 4)),
        (lambda: nn.Conv2d(256, 256, 3, 2, 1), (16, 256, 14, 14)),
        (lambda: nn.Conv2d(512, 2048, 1), (16, 512, 4, 4)),
        (lambda: nn.Conv2d(960, 960, 3, padding=1, groups=960), (16, 960, 5, 5)),
        (lambda: nn.Conv2d(64, 64, (1, 5), padding=(0, 8), dilation=4), (16, 64, 2, 196)),
    ],
)
def test_a_convolutions_threads_share_its_work(library, layer, shape):
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()

    def step(model, x):
        model(x).square().sum().backward()

    with balance.counting(library, 64) as kernels:
        accelerate(step, num_processes=1)(layer(), x)
    found = {name: work.imbalance(64) for name, work in kernels.items() if work.parallel}
    assert len(found) >= 2
    assert max(found.values()) <= 1.5, found


def test_one_pixel_for_64_threads_is_counted_as_uneven(library):
    side = Side.of(2, 2, 2, 1, 0, 0)
    shape = ConvShape(1, 1 << 16, 1 << 16, side, side, False)
    with balance.counting(library, 64) as kernels:
        library.call(
            "average_pool_forward", torch.ones(shape.input), torch.empty(shape.output), shape
        )
    assert kernels["average_pool_forward"].imbalance(64) > 10
