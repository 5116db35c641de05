"""Training jobs for the tests on several hosts. Each maker gives `(function, *args)`."""

import oracle
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate


def train(model, optimizer, loader):
    losses = []
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.unregistered = torch.randn(8, 8)

    def forward(self, inputs):
        return inputs @ self.unregistered


def wide(width=520):
    """Its gradients fill several buckets, with BatchNorm's all-reduces in between."""
    hidden = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.Tanh()]
    model = nn.Sequential(
        Projection(),
        nn.Linear(8, width),
        nn.Dropout(0.2),
        *hidden,
        nn.Linear(width, width),
        nn.Linear(width, 3),
    )
    data = TensorDataset(torch.randn(39, 8), torch.randint(3, (39,)))
    order = torch.Generator().manual_seed(torch.initial_seed())
    loader = DataLoader(data, 13, shuffle=True, generator=order)
    return train, model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), loader


def lookups():
    model = nn.Sequential(nn.Embedding(5000, 16), nn.Flatten(), nn.Linear(64, 32), nn.Linear(32, 3))
    loader = DataLoader(TensorDataset(torch.randint(5000, (52, 4)), torch.randint(3, (52,))), 13)
    return train, model, torch.optim.Adam(model.parameters(), 0.01), loader


def check_sparsity_and_tables(**flags):
    """One process is the control for sparsity, since the plain call has no masks."""

    def left(**flags):
        outcome, function = oracle.outcome(lookups, accelerate(**flags), torch.float64)
        model, optimizer, _ = outcome["args"]
        return (outcome["returned"], model.state_dict(), optimizer.state_dict()), function.report

    rigl = {"algorithm": "rigl", "sparsity": 0.75, "update": {"freq": 2}}
    for sparsity in (None, rigl):
        expected, _ = left(num_processes=1, sparsity=sparsity)
        actual, report = left(sparsity=sparsity, shard_embeddings=["0"], disable="tuning", **flags)
        oracle.assert_same(actual, expected)
        assert "0 is split" in report.applied["shard_embeddings"], report
    assert (actual[1]["2.weight"] == 0).double().mean() >= 0.75
