"""Models beyond the five reference workloads, in the form that `workloads.train` takes.

Only step times are read from them, so their data is random. `accuracy` is the exception.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks import workloads

Objects = tuple[nn.Module, torch.optim.Optimizer, DataLoader[Any]]

DISTILBERT = "distilbert/distilbert-base-uncased"
KINDS = ("depthwise", "encoder", "lstm", "bn-mlp")
LARGE = ("distilbert", "head")
TINY = ("tiny", "tiny-sgd")
_WORDS = 20_000
# The quick reference workloads get this many times the steps.
_MORE_STEPS = {"mlp": 4, "cnn": 2, "embedding": 2}


def _depthwise() -> nn.Module:
    def unit(inputs: int, outputs: int, size: int, stride: int, groups: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, 1, groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU6())

    layers = [unit(3, 32, 3, 1, 1)]
    for inputs, outputs, stride in ((32, 64, 2), (64, 128, 1), (128, 128, 2), (128, 256, 1)):
        layers += [unit(inputs, inputs, 3, stride, inputs), unit(inputs, outputs, 1, 1, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(192, 4, 768, dropout=0.1, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    return nn.Sequential(nn.Embedding(256, 192), encoder, nn.Linear(192, 256), nn.Flatten(0, 1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.out = nn.Embedding(256, 128), nn.Linear(256, 256)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.out(self.lstm(self.tokens(ids))[0]).flatten(0, 1)


def _bn_mlp() -> nn.Module:
    first = [nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU()]
    second = [nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Linear(256, 10))


def _tiny() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))


def _large_head() -> nn.Module:
    model = workloads.GPT(256, depth=2)
    model.tokens, model.out = nn.Embedding(_WORDS, 256), nn.Linear(256, _WORDS)
    return model


class DistilBert(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, num_labels=10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids).logits


class _Spec(NamedTuple):
    model: Callable[[], nn.Module]
    batch: int
    shape: tuple[int, ...]  # of one sample
    words: int = 0  # the samples are ids below this, or else floats
    each_position: bool = False  # has a target
    lr: float = 1e-3
    steps: float = 1  # times the usual number, so that each takes a similar time
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


_SPECS = {
    "depthwise": _Spec(_depthwise, 64, (3, 32, 32)),
    "encoder": _Spec(_encoder, 16, (64,), 256, True),
    "lstm": _Spec(Recurrent, 32, (64,), 256, True),
    "bn-mlp": _Spec(_bn_mlp, 256, (128,), steps=10),
    "tiny": _Spec(_tiny, 16, (16,), steps=50),
    "tiny-sgd": _Spec(_tiny, 16, (16,), steps=50, optimizer=torch.optim.SGD),
    # Three timed steps, so that a median is not of a step with a self-check.
    "head": _Spec(_large_head, 8, (workloads.CONTEXT,), _WORDS, True, steps=0.75),
    "distilbert": _Spec(DistilBert, 16, (32,), 30_000, lr=5e-5, steps=0.75),
}


def timed_steps(name: str, usual: int) -> int:
    factor = _SPECS[name].steps if name in _SPECS else _MORE_STEPS.get(name, 1)
    return max(round(usual * factor), 1)


def build(name: str, steps: int) -> Objects:
    """Any workload by name. `accuracy` is `cnn`, with new samples of the whole set each epoch."""
    if name == "accuracy":
        model, optimizer, _ = workloads.build("cnn", 1)
        data, batch = TensorDataset(*workloads.fashion_mnist()), workloads.BATCH["cnn"]
        sampler = RandomSampler(data, num_samples=steps * batch)
        return model, optimizer, DataLoader(data, batch, sampler=sampler)
    if name not in _SPECS:
        return workloads.build(name, steps)
    torch.manual_seed(0)
    spec = _SPECS[name]
    shape = (steps * spec.batch, *spec.shape)
    inputs = torch.randint(spec.words, shape) if spec.words else torch.randn(shape)
    targets = inputs.roll(-1, 1) if spec.each_position else torch.randint(10, shape[:1])
    model = spec.model()
    loader = DataLoader(TensorDataset(inputs, targets), spec.batch, shuffle=True)
    return model, spec.optimizer(model.parameters(), lr=spec.lr), loader
