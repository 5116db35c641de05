"""What `precision="int16"` and `"auto"` gain over our own float32, and whether accuracy holds.

python -m benchmarks.precision products
python -m benchmarks.precision operators
python -m benchmarks.precision speed bert vit [--top 6]
python -m benchmarks.precision accuracy cnn distilbert regression
"""

from __future__ import annotations

import argparse
import functools
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import profile, suite, workloads
from benchmarks.markdown import table
from nano_accel import accelerate
from nano_accel.autotune import timer
from nano_accel.ops import arithmetic, attention, convolution, gemm, layouts, linear
from nano_accel.ops.candidates import Candidates
from nano_accel.system import cpus

_SHAPES = (2048, 2048, 2048), (1024, 768, 3072), (256, 768, 3072), (1576, 192, 768)
_SEEDS = 0, 1, 2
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


def _operators(is_uneven: bool) -> Iterator[tuple[str, Candidates | None]]:
    """If it `is_uneven`, the factors' features differ by a million, and need float32."""

    def factors(first: Sequence[int], second: Sequence[int], dim: int, own: int) -> list[Tensor]:
        a, b = torch.randn(*first), torch.randn(*second)
        units = torch.logspace(0, 6 * is_uneven, first[dim])[torch.randperm(first[dim])]
        a.movedim(dim, -1).mul_(units)
        b.movedim(own, -1).div_(units)
        return [a.requires_grad_(), b.requires_grad_()]

    yield "linear 768 to 3072, 256 rows", linear.candidates(*factors((256, 768), (3072, 768), 1, 1))
    for shape in (8, 12, 128, 64), (2, 12, 512, 64), (1, 4, 1024, 128):
        query, key = factors(shape, shape, 3, 3)
        found = attention.candidates(query, key, torch.randn(shape), is_causal=True)
        assert found
        # In the graph our float32 kernel takes long sequences too.
        options = attention._Options(True, shape[3] ** -0.5, 0.0)
        fused = functools.partial(attention._as_flash, attention._Fused, options)
        found = found._replace(implementations={**found.implementations, "fused": fused})
        yield f"causal attention {'x'.join(map(str, shape))}", found
    for images, channels, side in (16, 128, 28), (16, 256, 14), (8, 512, 28):
        x, weight = factors((images, channels, side, side), (channels, channels, 3, 3), 1, 1)
        found = convolution.candidates(layouts.as_image(x), weight, None, 1, 1)
        yield f"3x3, {images}x{channels}x{side}x{side}", found
    for taps in 2, 4:
        x, weight = factors((4, 512, 16, 16), (512, 256, taps, taps), 1, 0)
        found = convolution.transposed_candidates(
            layouts.as_image(x), weight, None, 2, taps // 2 - 1
        )
        yield f"transposed {taps}x{taps} by 2, 4x512x16x16 to 256", found


def _race(candidates: Candidates) -> tuple[str, float, float, float]:
    """The fastest in float32, its seconds, and int16's gain and error."""
    ways, operands = candidates.implementations, candidates.operands
    steps = {name: timer.step_of(way, operands) for name, way in ways.items()}
    first, second = timer.times(steps), timer.times(steps)
    seconds = {name: min(first[name], second[name]) for name in steps}
    ours = next(name for name in ways if arithmetic.of(name))
    best = min(seconds.keys() - {ours}, key=seconds.__getitem__)
    with torch.no_grad():
        found, exact = (ways[name](*operands) for name in (ours, best))
    error = ((found - exact).norm() / exact.norm()).item()
    return best, seconds[best], seconds[best] / seconds[ours], error


def operators() -> str:
    """Forward and backward. Uneven factors are timed forward only, where all of it falls back."""
    lines = []
    for (name, usual), (_, uneven) in zip(_operators(False), _operators(True), strict=True):
        assert usual and uneven
        best, seconds, gain, error = _race(usual)
        with torch.no_grad():
            fallen = _race(uneven)[2]
        lines.append(
            [name, best, f"{1e3 * seconds:.0f}", f"{gain:.2f}", f"{fallen:.2f}", f"{error:.1e}"]
        )
    return table(["operator", "float32", "ms", "gain", "if uneven", "error"], lines)


def speed(name: str, steps: int, top: int) -> str:
    """The two take turns on the same batches. The first turn tunes."""
    workload = suite.build(name, suite.steps_of(name, steps))
    exact, auto = (
        workload._replace(train=accelerate(workload.train, precision=precision))
        for precision in (None, "auto")
    )
    turns = [(profile._timed(exact), profile._timed(auto)) for _ in range(3)]
    before, after = map(min, zip(*turns[1:], strict=True))
    text = f"{name}: {before:.0f} ms a step in float32, {after:.0f} in auto: {before / after:.2f}x"
    return f"{text}\n{profile.text(*profile.measure(auto), top)}" if top else text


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
    model, (images, labels) = workloads.ConvNet(), workloads.fashion_mnist()
    picks = torch.randperm(len(labels))[: len(labels) // 128 * 128].view(-1, 128)
    _fit(model, ((images[i], labels[i]) for i in picks), len(picks), 2e-3, F.cross_entropy)
    images, labels = workloads.fashion_mnist("t10k")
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


TASKS: dict[str, Callable[[], Scores]] = {f.__name__: f for f in (cnn, distilbert, regression)}


def accuracy(name: str) -> str:
    """Without tuning, int16 runs wherever it is offered, and so on any CPU."""
    runs = []
    for precision, seed in [*((None, seed) for seed in _SEEDS), ("int16", _SEEDS[0])]:
        torch.manual_seed(seed)
        runs.append(accelerate(TASKS[name], precision=precision, disable="tuning")())
    lines = [[score, *(f"{run[score]:.5g}" for run in runs)] for score in runs[0]]
    return table([name, *(f"float32, seed {seed}" for seed in _SEEDS), "int16, seed 0"], lines)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("products")
    commands.add_parser("operators")
    commands.add_parser("accuracy").add_argument("names", nargs="+", choices=TASKS)
    add = commands.add_parser("speed").add_argument
    add("names", nargs="+", choices=suite.NAMES)
    add("--steps", type=int, default=2, help="of a large workload; default: %(default)s")
    add("--top", type=int, default=0, help="operators to show, from a profile under auto")
    given = parser.parse_args(words)
    print(f"{cpus.name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if given.command == "products":
        print(products())
    if given.command == "operators":
        print(accelerate(operators, precision="int16")())
    for name in getattr(given, "names", ()):
        is_speed = given.command == "speed"
        print(speed(name, given.steps, given.top) if is_speed else accuracy(name), flush=True)


if __name__ == "__main__":
    main()
