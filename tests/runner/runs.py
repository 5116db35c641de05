"""A small run with every source of state, and the plain loop that the runner must equal."""

import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from nano_accel import Runner

SAMPLES = 23
RIGL = {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 3}}


class Noisy(Dataset):
    """Augments from all three global generators."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.01 * (torch.rand(()) + random.random() + np.random.rand()), y


def step(model, batch):
    x, y = batch
    scores = model(x)
    return {"loss": F.cross_entropy(scores, y), "accuracy": (scores.argmax(1) == y).double().mean()}


def build(batch=4, dropout=0.3, dtype=torch.float64, noisy=True, seed=0, norm=False, **loading):
    own = torch.Generator().manual_seed(1)
    x, y = torch.randn(SAMPLES, 6, generator=own, dtype=dtype), torch.arange(SAMPLES) % 3
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    layers = nn.Linear(6, 8, bias=not norm), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    data = TensorDataset(x, y)
    return types.SimpleNamespace(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9),
        loader=DataLoader(Noisy(data) if noisy else data, batch, shuffle=True, **loading),
        test_loader=DataLoader(data, 5),
    )


def runner(run, step=step, **keys):
    return Runner(run.model, run.optimizer, step, run.scheduler, **{"progress": False, **keys})


def state(run):
    return run.model.state_dict(), run.optimizer.state_dict(), run.scheduler.state_dict()


def random_numbers():
    return torch.rand(1), random.random(), np.random.rand()


def plain(run, epochs, clip=None, evaluates=False):
    losses, scores = [], []
    for _ in range(epochs):
        run.model.train()
        for batch in run.loader:
            run.optimizer.zero_grad()
            loss = step(run.model, batch)["loss"]
            loss.backward()
            if clip:
                clip(run.model.parameters())
            run.optimizer.step()
            run.scheduler.step()
            losses.append(loss.item())
        if evaluates:
            run.model.eval()
            with torch.no_grad():
                sums = [step(run.model, b)["loss"].item() * len(b[0]) for b in run.test_loader]
            scores.append(sum(sums) / SAMPLES)
    return losses, scores


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, run):
        if run.global_step == self.step:
            run.stop()


def saved_steps(folder):
    return sorted(int(path.stem.split("_")[1]) for path in folder.glob("checkpoint_*.pt"))
