import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def samples(count=29, shape=(6,), classes=3):
    return TensorDataset(torch.randn(count, *shape), torch.randint(classes, (count,)))


def batches(count=29, size=8, shape=(6,), **options):
    return DataLoader(samples(count, shape), size, **{"shuffle": True, **options})


def mlp():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Dropout(0.2), nn.Linear(10, 3))


def sgd(*models):
    parameters = [p for model in models for p in model.parameters()]
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adam(*models):
    return torch.optim.Adam([p for model in models for p in model.parameters()], 0.01, eps=1e-4)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def fit(model, optimizer, loader):
    return [descend(optimizer, F.cross_entropy(model(x), y)) for _ in range(2) for x, y in loader]


def classify(model, loader=None):
    """The usual loop, for `model`."""
    return fit, model, sgd(model), batches() if loader is None else loader


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.drop, self.out = nn.Dropout2d(0.25), nn.Linear(36, 3)

    def forward(self, x):
        x = F.max_pool2d(self.drop(F.relu(self.norm(self.conv(x)))), 2)
        x = F.dropout(x, 0.1, self.training)
        return self.out(x.view(x.size(0), -1))
