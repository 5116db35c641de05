"""What `precision="int16"` gains over our own float32 in a matmul, and the flag's accuracy.

python -m benchmarks.studies.precision products
python -m benchmarks.studies.precision accuracy cnn distilbert lora regression
"""

from __future__ import annotations

import argparse
import functools
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.jobs import data, simple
from benchmarks.jobs.library.pretrained import SMOLLM
from benchmarks.reports.markdown import table
from nano_accel import accelerate
from nano_accel.autotune import timer
from nano_accel.ops import gemm, linear
from nano_accel.system import cpus

_SHAPES = (2048, 2048, 2048), (1024, 768, 3072), (256, 768, 3072), (1576, 192, 768)
_SEEDS = range(5)
_DISTILBERT = "distilbert/distilbert-base-uncased"

Scores = dict[str, float]


def products() -> str:
    """A linear layer's three products, with their packing."""
    methods: dict[str, Any] = {"MKL": linear._pytorch, "oneDNN": linear._onednn}
    methods |= {"GEMM": gemm.multiply, "int16": gemm.Coarse("int16")}
    lines = []
    for rows, inputs, out in _SHAPES:
        x, weight, grad = (
            torch.randn(rows, inputs),
            torch.randn(out, inputs),
            torch.randn(rows, out),
        )
        pairs = (x, weight.t()), (grad, weight), (grad.t(), x)
        seconds, error = dict.fromkeys(methods, 0.0), 0.0
        for pair in pairs:
            steps = {n: functools.partial(f, *pair, None, x.dtype) for n, f in methods.items()}
            seconds = {name: seconds[name] + own for name, own in timer.times(steps).items()}
            exact = steps["MKL"]()
            error = max(error, ((steps["int16"]() - exact).norm() / exact.norm()).item())
        *floats, ours = (6e-9 * rows * inputs * out / each for each in seconds.values())
        rates = (f"{rate:.0f}" for rate in (*floats, ours))
        lines.append(
            [f"{rows}x{inputs}x{out}", *rates, f"{ours / max(floats):.2f}", f"{error:.1e}"]
        )
    return table(["GFLOP/s", *methods, "gain", "error"], lines)


def _fit(model: nn.Module, batches: Iterable[Any], steps: int, rate: float, loss: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()


def _classified(logits: Tensor, labels: Tensor) -> Scores:
    right = (logits.argmax(1) == labels).float().mean().item()
    return {"loss": F.cross_entropy(logits, labels).item(), "% right": 100 * right}


def cnn() -> Scores:
    """An epoch in batches of 128, and then the whole test set."""
    model, (images, labels) = simple.ConvNet(), data.fashion_mnist()
    picks = torch.randperm(len(labels))[: len(labels) // 128 * 128].view(-1, 128)
    _fit(model, ((images[i], labels[i]) for i in picks), len(picks), 2e-3, F.cross_entropy)
    images, labels = data.fashion_mnist("t10k")
    with torch.no_grad():
        return _classified(torch.cat([*map(model, images.split(128))]), labels)


@functools.cache
def _passages() -> tuple[Tensor, Tensor]:
    """Passages of 32 tokens from four modules of the standard library, and each one's module."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_DISTILBERT)
    folder, found = Path(sysconfig.get_paths()["stdlib"]), []
    for module in ("argparse", "tarfile", "turtle", "_pydecimal"):
        text = (folder / f"{module}.py").read_text()
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        found.append(ids[: 500 * 31].view(500, 31))
    ids = F.pad(torch.cat(found), (1, 0), value=tokenizer.cls_token_id)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return ids[order], order // 500


def distilbert() -> Scores:
    """Which module is a passage from? 64 steps of 8, and then 256 passages that were held out."""
    import transformers

    transformers.logging.set_verbosity_error()  # the new head is reported on each load
    ids, labels = _passages()
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(_DISTILBERT, num_labels=4).train()
    picks = 256 + torch.randperm(len(ids) - 256)[: 64 * 8].view(64, 8)
    batches = ((ids[i], labels[i]) for i in picks)
    _fit(model, batches, len(picks), 1e-4, lambda out, y: F.cross_entropy(out.logits, y))
    with torch.no_grad():
        logits = torch.cat([model.eval()(part).logits for part in ids[:256].split(8)])
    return _classified(logits, labels[:256])


def lora() -> Scores:
    """SmolLM2-135M learns `argparse`: 32 steps of 4 passages, and then 32 that were held out."""
    import peft
    import transformers

    text = (Path(sysconfig.get_paths()["stdlib"]) / "argparse.py").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, verbose=False).input_ids
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    held_out, seen = torch.tensor(ids[: 256 * 48]).view(256, 48)[order].split([32, 224])
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    adapters = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).train()

    def loss(output: Any, ids: Tensor) -> Tensor:
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    batches = seen[torch.randperm(len(seen))[: 32 * 4]].split(4)
    _fit(model, zip(batches, batches, strict=True), len(batches), 2e-3, loss)
    with torch.no_grad():
        return {"loss": sum(loss(model.eval()(x), x).item() for x in held_out.split(4)) / 8}


class _Regressor(nn.Module):
    """It takes raw features. Its first weights make up for their units, so all of them count."""

    def __init__(self, units: Tensor) -> None:
        super().__init__()
        self.units, self.first = units, nn.Linear(len(units), 256)
        self.rest = nn.Sequential(nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(F.linear(x, self.first.weight / self.units, self.first.bias))[:, 0]


def regression() -> Scores:
    """128 features in units from 1 to a million. The target has a variance of about 1."""
    fixed, units = torch.Generator().manual_seed(0), torch.logspace(0, 6, 128)
    z = torch.randn(1 << 15, 128, generator=fixed)
    y = (z @ torch.randn(128, 4, generator=fixed) / 128**0.5).tanh().sum(1) * 0.8
    model, x, picks = _Regressor(units), z * units, torch.randint(4096, len(z), (1000, 512))
    _fit(model, ((x[i], y[i]) for i in picks), len(picks), 3e-3, F.mse_loss)
    with torch.no_grad():
        return {"squared error": F.mse_loss(model(x[:4096]), y[:4096]).item()}


TASKS: dict[str, Callable[[], Scores]] = {
    f.__name__: f for f in (cnn, distilbert, lora, regression)
}


def accuracy(name: str) -> str:
    """Without tuning, int16 runs wherever it is offered, and so on any CPU."""
    extras: dict[str, Any] = {"auto": {}, "bf16": {}, "int16": {"disable": "tuning"}}

    def scores(seed: int, **flags: Any) -> Scores:
        torch.manual_seed(seed)
        return accelerate(TASKS[name], **flags)()

    runs = {f"seed {seed}": scores(seed) for seed in _SEEDS}
    runs |= {each: scores(_SEEDS[0], precision=each, **own) for each, own in extras.items()}
    lines = [[score, *(f"{run[score]:.5g}" for run in runs.values())] for score in runs["auto"]]
    return table([name, *runs], lines)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.precision", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("products")
    commands.add_parser("accuracy").add_argument("names", nargs="+", choices=TASKS)
    given = parser.parse_args(words)
    print(f"{cpus.name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if given.command == "products":
        print(products())
    for name in getattr(given, "names", ()):
        print(accuracy(name), flush=True)


if __name__ == "__main__":
    main()
