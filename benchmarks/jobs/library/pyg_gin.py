"""PyTorch Geometric: a five-layer GIN on shuffled mini-batches of molecule-sized graphs."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, MLP, global_add_pool

RANDOM = np.random.default_rng(0)


def molecule() -> Data:
    atoms = RANDOM.integers(0, 14, RANDOM.integers(12, 50))
    bonds = np.array([(i, RANDOM.integers(max(0, i - 4), i)) for i in range(1, len(atoms))]).T
    return Data(
        x=torch.from_numpy(np.eye(14, dtype=np.float32)[atoms]),
        edge_index=torch.from_numpy(np.concatenate([bonds, bonds[::-1]], 1).copy()),
        y=torch.tensor([int(atoms.mean() > 6.5)]),
    )


GRAPHS = [molecule() for _ in range(2000)]


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = GIN(14, 64, num_layers=5, norm="batch_norm")
        self.head = MLP([64, 64, 2], norm=None, dropout=0.5)

    def forward(self, x: Tensor, edges: Tensor, owners: Tensor) -> Tensor:
        return self.head(global_add_pool(self.body(x, edges), owners))


def train() -> list[float]:
    torch.manual_seed(0)
    model, losses = Classifier(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(12):
        for batch in DataLoader(GRAPHS, batch_size=128, shuffle=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses
