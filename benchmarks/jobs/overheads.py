"""Loops of many small operators, or of sizes that never repeat, where our own Python would show.

Each function builds a job, and gives a call of it that takes about half a second.
"""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Run = Callable[[], object]


def _training(model: nn.Module, loss: Callable[[], Tensor], steps: int) -> Run:
    optimizer = torch.optim.Adam(model.parameters())

    def run() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    return run


def _inference(model: nn.Module, call: Run, count: int) -> Run:
    model.eval()
    return torch.no_grad()(lambda: [call() is None for _ in range(count)])


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _tokens(rows: int) -> Tensor:
    return torch.randint(1000, (rows, random.randrange(8, 120)))


def gcn_on_new_sizes() -> Run:
    from torch_geometric.nn import GCN

    def loss() -> Tensor:
        nodes, edges = random.randrange(500, 1200), random.randrange(1500, 3000)
        return model(torch.randn(nodes, 32), torch.randint(nodes, (2, edges))).square().mean()

    return _training(model := GCN(32, 64, 3, 8), loss, 150)


def mlp_training() -> Run:
    model, x = _mlp(8, 64, 1), torch.randn(512, 8)
    return _training(model, lambda: model(x).square().mean(), 1000)


def mlp_inference() -> Run:
    model, x = _mlp(256, 256, 10), torch.randn(64, 256)
    return _inference(model, lambda: model(x), 4000)


def mlp_cast_from_float64() -> Run:
    """The study runs it with `precision=32`."""
    model, x = _mlp(8, 64, 4).double(), torch.randn(64, 8, dtype=torch.float64)
    return _training(model, lambda: F.mse_loss(model(x), x[:, :4]), 1500)


def generate() -> Run:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_embd=256, n_layer=4, n_head=4))
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return _inference(model, lambda: model.generate(_tokens(8), **options), 6)


def encoder_on_new_lengths() -> Run:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoder(layer, 2))
    return _training(model, lambda: model(_tokens(8)).square().mean(), 60)


def bert_on_one_row() -> Run:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    model = BertModel(BertConfig(vocab_size=1000, num_hidden_layers=4, **sizes))
    return _inference(model, lambda: model(_tokens(1)), 150)


class _Cell(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        h = c = x.new_zeros(x.shape[1], self.out_features // 4)
        for now in x:
            i, f, g, o = super().forward(torch.cat([now, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


def lstm_cell() -> Run:
    model, x = _Cell(32 + 128, 4 * 128), torch.randn(30, 64, 32)
    return _training(model, lambda: model(x).square().mean(), 50)


class _Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(128, 8)
        self.experts = nn.ModuleList(_mlp(128, 256, 128) for _ in range(8))

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            y = y.index_add(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return y


def mixture_of_experts() -> Run:
    model = _Experts()
    return _training(model, lambda: model(torch.randn(512, 128)).square().mean(), 60)


def mobilenet_on_one_image() -> Run:
    from torchvision.models import mobilenet_v3_small

    model, x = mobilenet_v3_small(), torch.randn(1, 3, 224, 224)
    return _inference(model, lambda: model(x), 100)


JOBS = {
    each.__name__: each
    for each in (
        *(gcn_on_new_sizes, mlp_training, mlp_inference, mlp_cast_from_float64, generate),
        *(encoder_on_new_lengths, bert_on_one_row, lstm_cell, mixture_of_experts),
        mobilenet_on_one_image,
    )
}
