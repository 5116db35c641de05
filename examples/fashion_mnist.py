"""Trains a small CNN on Fashion-MNIST, with validation and a progress bar.

    python examples/fashion_mnist.py --num-processes 2 --precision bf16

The data (Zalando Research, MIT licence) comes from Debian's `dataset-fashion-mnist`, or from a
folder with the four idx files that you name with --data.
"""

from __future__ import annotations

import argparse
import gzip
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm.auto import tqdm

from nano_accel import accelerate

Loader = DataLoader[tuple[Tensor, ...]]


def read(folder: Path, name: str, header: int) -> Tensor:
    if (folder / name).is_file():
        raw = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").is_file():
        raw = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise SystemExit(
            f"There is no {name}.gz in {folder}.\nInstall the data with `apt install "
            "dataset-fashion-mnist`, or name the folder that holds it with --data."
        )
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=header)


def load(folder: Path, split: str, limit: int | None) -> TensorDataset:
    images = read(folder, f"{split}-images-idx3-ubyte", 16).view(-1, 1, 28, 28)[:limit]
    labels = read(folder, f"{split}-labels-idx1-ubyte", 8)[:limit]
    return TensorDataset((images / 255 - 0.286) / 0.353, labels.long())


def network() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    hidden = [nn.Linear(32 * 7 * 7, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), *hidden, nn.Linear(64, 10))


@torch.no_grad()
def accuracy(model: nn.Module, loader: Loader) -> float:
    model.eval()
    correct = total = 0
    for images, labels in loader:
        correct += int((model(images).argmax(1) == labels).sum())
        total += len(labels)
    return correct / total


def train(model: nn.Module, training: Loader, validation: Loader, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(training))
    for epoch in range(1, epochs + 1):
        model.train()
        progress = tqdm(training, desc=f"epoch {epoch}")
        for images, labels in progress:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation):.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small CNN on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--plain", action="store_true", help="train without nano_accel")
    parser.add_argument("--num-processes", type=int, default=1)
    parser.add_argument("--precision", help="64, 32, 16 or bf16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--limit", type=int, help="use only this many images of each file")
    args = parser.parse_args()
    if args.epochs < 1 or (args.limit is not None and args.limit < 200):
        parser.error("--epochs must be at least 1, and --limit at least 200")

    torch.manual_seed(args.seed)
    seen, held_out = random_split(load(args.data, "train", args.limit), [0.95, 0.05])
    if not 2 <= args.batch_size <= len(seen):
        parser.error(f"--batch-size must be from 2 to {len(seen)}, the number of training images")
    training = DataLoader(seen, args.batch_size, shuffle=True, drop_last=True)
    validation = DataLoader(held_out, batch_size=256)
    test = DataLoader(load(args.data, "t10k", args.limit), batch_size=256)
    model = network()

    fast = accelerate(train, num_processes=args.num_processes, precision=args.precision)
    started = time.perf_counter()
    (train if args.plain else fast)(model, training, validation, args.epochs)
    seconds = time.perf_counter() - started
    if not args.plain:
        print(fast.report)
    print(f"test accuracy {accuracy(model, test):.2%} after {seconds:.1f} s of training")


if __name__ == "__main__":
    main()
