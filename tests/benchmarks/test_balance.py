"""With 64 threads, no thread of a kernel has over 1.5 times the mean work."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.studies import balance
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


class Adapted(nn.Module):
    """A frozen layer with a low-rank term, a narrow one that learns, and a head."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(576, 192).requires_grad_(False)
        self.down, self.up = nn.Linear(576, 8, bias=False), nn.Linear(8, 192, bias=False)
        self.narrow, self.head = nn.Linear(192, 48), nn.Linear(48, 3000)

    def forward(self, x, labels):
        hidden = F.silu(self.base(x) + self.up(self.down(F.dropout(x, 0.1))) * 2)
        return F.cross_entropy(self.head(self.narrow(hidden)), labels)


class Spreading(nn.Linear):
    def forward(self, x, edges):
        x = super().forward(x)
        return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).square().mean()


@pytest.mark.parametrize("name", ["ignored labels", "message passing"])
def test_a_steps_threads_share_its_work(library, name):
    torch.manual_seed(0)
    if name == "ignored labels":
        labels = torch.randint(300, (2000,)).masked_fill(torch.arange(2000) % 500 > 280, -100)
        model, inputs = Adapted(), (torch.randn(2000, 576), labels)
    else:
        model, inputs = (
            Spreading(112, 64),
            (torch.randn(5000, 112), torch.randint(5000, (2, 50000))),
        )

    def step(model, optimizer):
        model(*inputs).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()

    with balance.counting(library, 64) as kernels:
        accelerate(step, num_processes=1)(model, torch.optim.AdamW(model.parameters()))
    found = {name: work.imbalance(64) for name, work in kernels.items() if work.parallel}
    assert {"gemm", "adam_step", "scale_spans"} <= found.keys()
    assert max(found.values()) <= 1.5, found


def test_one_pixel_for_64_threads_is_counted_as_uneven(library):
    side = Side.of(2, 2, 2, 1, 0, 0)
    shape = ConvShape(1, 1 << 16, 1 << 16, side, side, False)
    with balance.counting(library, 64) as kernels:
        library.call(
            "average_pool_forward", torch.ones(shape.input), torch.empty(shape.output), shape
        )
    assert kernels["average_pool_forward"].imbalance(64) > 10
