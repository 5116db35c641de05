"""Workers with different numbers of rows exchange each BatchNorm's statistics in one order."""

import forcing
import pytest
import torch
from torch import nn

import nano_accel
from nano_accel.distributed.split.sync_batch_norm import WholeBatch
from nano_accel.errors import DivergenceError


class Parallel(nn.Module):
    """Three norms of one size, none of which needs another, whose results are used out of order."""

    def __init__(self, side, **options):
        super().__init__()
        self.side = side
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(32, 32, size, padding="same"), nn.BatchNorm2d(32, **options))
            for size in (3, 1, 3)
        )

    def forward(self, x):
        first, second, third = (branch(x) for branch in self.branches)
        return (third.tanh() + second) * first.sigmoid()


def step(model, rows):
    output = model(torch.rand(rows, 32, model.side, model.side))
    output.square().mean().backward()
    return output, [each.grad for each in model.parameters()], [*model.buffers()]


@pytest.mark.parametrize("options", [{}, {"affine": False, "track_running_stats": False}], ids=str)
# With 14 pixels a side, three rows are large enough to be recorded, and two are not. With one, a
# single row has no norm of ours.
@pytest.mark.parametrize(("side", "extra"), [(14, "2n+1"), (1, "n+1")])
def test_an_odd_batch_gives_plains_statistics(both, workers, side, extra, options, kernels):
    rows = workers + 1 if extra == "n+1" else 2 * workers + 1
    plain, ours = both(
        step, Parallel(side, **options), rows, num_processes=workers, disable="tuning"
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)


def misname_layers():
    """In a worker, until it is released."""
    plain = WholeBatch.__init__

    def misnamed(self, layer, *others):
        plain(self, "another layer", *others)

    forcing.patch_until_released(WholeBatch, "__init__", misnamed)


def test_workers_at_different_layers_exchange_nothing(both, kernels):
    with forcing.forced("first", 2), pytest.warns(match="not all at BatchNorm's statistics"):
        forcing.in_workers(2, misname_layers)
        plain, ours = both(step, Parallel(4), 5, num_processes=2, disable="tuning")
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)


class Branching(Parallel):
    def forward(self, x):
        return self.branches[nano_accel.rank()](x)


def test_whole_batches_that_take_different_norms_raise():
    def function(model, loader):
        return [step(model, len(batch)) for batch in loader]

    fast = nano_accel.accelerate(function, num_processes=2, split_batches=False, auto_lr=False)
    with pytest.raises(DivergenceError, match="(?s)norm 1 of the model.*norm 2 of the model"):
        fast(Branching(4), torch.utils.data.DataLoader(range(4), 2))
