"""Training jobs for the tests on several hosts. Each maker gives `(function, *args)`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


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


def wide(width=400):
    """Its gradients fill several buckets, with BatchNorm's exchanges in between."""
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


def check_sparsity_and_tables(flags):
    pass
