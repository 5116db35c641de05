"""Three simple models for the studies: plain PyTorch, written as a user would write them.

`build(name, steps)` gives `(model, optimizer, loader)` with `steps` batches, and
`train(model, optimizer, loader)` is the one loop that trains them all.
"""

from __future__ import annotations

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.jobs.data import fashion_mnist, library_source

NAMES = ("mlp", "cnn", "gpt")
BATCH = {"mlp": 256, "cnn": 128, "gpt": 16}
CONTEXT = 128


class Windows(Dataset):
    """Next-byte prediction: a map-style dataset with its own `__getitem__`."""

    def __init__(self, text: Tensor, count: int) -> None:
        self.text, self.count = text, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * 7919 % (len(self.text) - CONTEXT - 1)
        window = self.text[start : start + CONTEXT + 1].long()
        return window[:-1], window[1:]


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.hidden, self.out = nn.Linear(64 * 7 * 7, 256), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = x.view(x.size(0), -1)  # as most tutorials write it; a channels-last tensor refuses it
        return self.out(F.relu(self.hidden(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, 4) for _ in range(depth)))
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1)))
        return self.out(self.norm(self.blocks(x))).flatten(0, 1)


def build(name: str, steps: int) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    count = steps * BATCH[name]
    model: nn.Module
    data: Dataset
    if name == "gpt":
        text = torch.frombuffer(bytearray(library_source()), dtype=torch.uint8)
        model, data = GPT(), Windows(text, count)
    else:
        images, labels = fashion_mnist()
        chosen = torch.arange(count) % len(labels)
        data = TensorDataset(images[chosen], labels[chosen])
        if name == "mlp":
            hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
            model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))
        else:
            model = ConvNet()
    kind = torch.optim.AdamW if name == "gpt" else torch.optim.Adam
    optimizer = kind(model.parameters(), lr=1e-3)
    return model, optimizer, DataLoader(data, batch_size=BATCH[name], shuffle=True)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> dict:
    """One epoch. Gives each step's loss and the clock at its end."""
    model.train()
    losses, clock = [], []
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        clock.append(time.perf_counter())
    return {"losses": losses, "clock": clock}
