"""With whole batches, a lookup with `max_norm` rewrites the rows that one large batch would."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from nano_accel import accelerate


def train(model, optimizer, loader):
    for _ in range(3):
        for ids in loader:
            optimizer.zero_grad()
            model(ids).sin().mean().backward()
            optimizer.step()


@pytest.mark.filterwarnings("ignore::nano_accel.NanoAccelWarning")
@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("samples", [16, 12])
def test_the_weights_are_those_of_one_large_batch(table, samples):
    torch.manual_seed(0)
    plain = nn.Sequential(table(60, 4, max_norm=1.0, norm_type=1), nn.Linear(4, 2)).double()
    model, ids = copy.deepcopy(plain), torch.randint(60, (samples, 3))
    train(plain, torch.optim.SGD(plain.parameters(), 1), DataLoader(ids, 8))
    shared = accelerate(train, num_processes=2, split_batches=False, auto_lr=False)
    shared(model, torch.optim.SGD(model.parameters(), 1), DataLoader(ids, 4))
    assert_close(model.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)
