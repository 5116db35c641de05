"""What each pod of job.yaml runs. One flag is all that differs from training on a laptop."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate


@accelerate(distributed_backend="k8s")
def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> None:
    for epoch in range(3):
        total = 0.0
        for points, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(points), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.10f}")
    print(f"largest weight: {max(p.abs().max().item() for p in model.parameters()):.10f}")


def build() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    """Made-up data, so that the pods need no volume: which of four numbers is the largest?"""
    torch.manual_seed(0)
    points = torch.randn(2048, 32, dtype=torch.float64)
    loader = DataLoader(TensorDataset(points, points[:, :4].argmax(1)), 256, shuffle=True)
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4)).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.01), loader


if __name__ == "__main__":
    train(*build())
