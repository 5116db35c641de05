"""Plots accuracy against sparsity for Static, GMP, SET and RigL, on Fashion-MNIST.

    python examples/sparse_training.py --seeds 3 --plot sparsity.png

The network is 784-300-100-10. The data is that of fashion_mnist.py, and the plot needs matplotlib.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fashion_mnist import load
from torch import Tensor, nn
from tqdm.auto import tqdm

from nano_accel import accelerate

ALGORITHMS = ("Static", "GMP", "SET", "RigL")
BATCH = 128


def config(algorithm: str, sparsity: float, steps: int) -> dict[str, Any]:
    """Masks change during the first three quarters of the steps, and then the weights settle."""
    if algorithm == "Static":
        return {"sparsity": sparsity}
    freq = max(min(100, steps // 20), 1)
    last = max(steps * 3 // 4 // freq, 1) * freq
    common = {"algorithm": algorithm, "update": {"freq": freq, "stop": last + 1}}
    if algorithm == "GMP":
        return common | {"schedule": {"type": "cubic", "init": 0, "final": sparsity, "steps": last}}
    fading = {"type": "cosine", "init": 0.3, "half_period": last}
    return common | {"sparsity": sparsity, "drop_fraction": fading}


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    batches = len(labels) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(BATCH)[:batches]:
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()


def plot(path: Path, sparsities: list[float], means: dict[tuple[str, float], float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes, places = figure.subplots(), range(len(sparsities))
    axes.axhline(means["dense", 0], color="grey", linestyle="--", label="dense")
    for name, marker in zip(ALGORITHMS, "os^D", strict=True):
        axes.plot(places, [means[name, s] for s in sparsities], marker=marker, label=name)
    axes.set_xticks(places, [f"{s * 100:g}%" for s in sparsities])
    axes.set(xlabel="sparsity", ylabel="test accuracy (%)", title="Fashion-MNIST, 784-300-100-10")
    axes.legend()
    figure.savefig(path)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Plots accuracy against sparsity.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.9, 0.95, 0.98])
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each mean is over")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--limit", type=int, help="use only this many images of each file")
    parser.add_argument("--plot", type=Path, default=Path("sparsity.png"))
    args = parser.parse_args()
    if min(args.epochs, args.seeds) < 1 or (args.limit is not None and args.limit < BATCH):
        parser.error(f"--epochs and --seeds must be at least 1, and --limit at least {BATCH}")
    if not all(0 <= sparsity < 1 for sparsity in args.sparsities):
        parser.error("--sparsities must be from 0 to below 1, such as 0.9")
    if not args.plot.parent.is_dir() or args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot must be a .png, .svg or .pdf file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error('the plot needs matplotlib: pip install ".[plot]"')
    return args


def main() -> None:
    args = arguments()
    images, labels = load(args.data, "train", args.limit).tensors
    test_images, test_labels = load(args.data, "t10k", args.limit).tensors

    def accuracy(algorithm: str, sparsity: float, seed: int) -> float:
        torch.manual_seed(seed)
        hidden = [nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU()]
        model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))
        steps = args.epochs * (len(labels) // BATCH)
        flag = None if algorithm == "dense" else config(algorithm, sparsity, steps)
        accelerate(train, sparsity=flag)(model, images, labels, args.epochs)
        return 100 * (model(test_images).argmax(1) == test_labels).float().mean().item()

    sparsities = sorted(set(args.sparsities))
    means = {}
    for case in tqdm([("dense", 0.0), *((name, s) for s in sparsities for name in ALGORITHMS)]):
        runs = [accuracy(*case, seed) for seed in range(args.seeds)]
        means[case] = statistics.mean(runs)
        spread = f"({min(runs):.2f} to {max(runs):.2f})"
        tqdm.write(f"{case[0]:6} at {case[1]:5.1%}: test accuracy {means[case]:.2f}% {spread}")
    plot(args.plot, sparsities, means)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
