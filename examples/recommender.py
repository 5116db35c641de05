"""Trains a recommender whose tables are split across the workers, and checks it against plain.

The data is made up: each user likes one genre of items. The model has a table of users, a table
of items, and a bag of the items that the user has seen.
"""

from __future__ import annotations

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate

GENRES, HISTORY, WIDTH, BATCH = 8, 6, 16, 512
Loader = DataLoader[tuple[Tensor, ...]]


class Recommender(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, WIDTH), nn.Embedding(items, WIDTH)
        self.seen = nn.EmbeddingBag(items, WIDTH, mode="mean")
        for table in (self.users, self.items, self.seen):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, user: Tensor, history: Tensor, item: Tensor) -> Tensor:
        return ((self.users(user) + self.seen(history)) * self.items(item)).sum(1)


def clicks(users: int, items: int, count: int) -> TensorDataset:
    """Half of the offered items are of the user's genre, and those are clicked."""
    user = torch.randint(users, (count, 1))
    liked = torch.randint(items // GENRES, (count, HISTORY + 1)) * GENRES + user % GENRES
    clicked = torch.rand(count) < 0.5
    other = (liked[:, 0] + torch.randint(1, GENRES, (count,))) % (items // GENRES * GENRES)
    return TensorDataset(user[:, 0], liked[:, 1:], liked[:, 0].where(clicked, other), clicked)


def train(model: nn.Module, loader: Loader, test: Loader) -> float:
    """Gives the share of the test's clicks that it predicts."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for *inputs, clicked in loader:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(*inputs), clicked.float()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.no_grad():
        right = [(model(*inputs) > 0) == clicked for *inputs, clicked in test]
    return torch.cat(right).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recommender with split tables.")
    parser.add_argument("--users", type=int, default=200_000)
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--num-processes", type=int, default=2)
    args = parser.parse_args()
    if min(args.users, args.steps) < 1 or args.items < GENRES:
        parser.error(f"--users and --steps must be at least 1, and --items at least {GENRES}")

    torch.manual_seed(0)
    model = Recommender(args.users, args.items)
    loaders = [
        DataLoader(clicks(args.users, args.items, steps * BATCH), batch_size=BATCH)
        for steps in (args.steps, 4)
    ]
    # With tuning, a model this small would stay in one process.
    fast = accelerate(
        train, num_processes=args.num_processes, shard_embeddings=True, disable=["tuning"]
    )
    print(f"plain test accuracy {train(copy.deepcopy(model), *loaders):.1%}", flush=True)
    print(f"split test accuracy {fast(model, *loaders):.1%}\n\n{fast.report}")
    print(fast.report.applied.get("shard_embeddings", "With one process nothing is split."))


if __name__ == "__main__":
    main()
