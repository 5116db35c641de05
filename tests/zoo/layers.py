"""Models that are wide enough for our own kernels. Their batches don't divide evenly."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.parts import adam, batches, classify, descend, fit


def _images(channels=3):
    return batches(12, 7, (channels, 6, 6))


def _head(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)


class _Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x).add_(x).tanh()


def residual_network():
    block = _Residual(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.GELU())
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(2, 1)
    return classify(nn.Sequential(*stem, block, nn.Conv2d(16, 32, 3, 2), *_head(32)), _images())


def inverted_residuals_with_frozen_statistics():
    narrow = nn.Conv2d(3, 24, 1, bias=False), nn.BatchNorm2d(24), nn.Conv2d(24, 32, 1)
    wide = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32).eval(), nn.SiLU(True)
    return classify(nn.Sequential(*narrow, _Residual(*wide), *_head(32)), _images())


def gradient_penalty_through_group_norm():
    def train(critic, optimizer, loader):
        for x, _ in loader:
            score = critic(x.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            descend(optimizer, score.mean() + slope.view(len(x), -1).norm(dim=1).mean())

    block = _Residual(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU())
    critic = nn.Sequential(block, *_head(16))
    return train, critic, adam(critic), _images(16)


class _Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.bias = nn.Linear(6, 96), nn.Parameter(torch.randn(2, 4, 4))
        self.mix, self.out = nn.Linear(32, 32), nn.Linear(32, 3)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        v = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        v = F.scaled_dot_product_attention(q, k, v, self.bias).view(-1, 2, 4, 16)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2).transpose(1, 2).flatten(2)
        return self.out(self.mix(F.gelu(x)).relu().mean(1))


def attention_of_three_kinds():
    model = _Attending()
    return fit, model, adam(model), batches(12, 7, (4, 6))


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(6, 32), nn.Linear(32, 3)
        self.lstm = nn.LSTM(32, 16, 2, batch_first=True, dropout=0.2, bidirectional=True)

    def forward(self, x):
        x, first = self.embed(x), torch.zeros(4, len(x), 16, requires_grad=True)
        x += self.lstm(x, (first, first))[0]
        return self.out(x[:, -1])


def lstm_with_a_residual_in_place_and_a_first_state_of_its_own():
    return classify(_Tagger(), batches(14, 7, (4, 6)))


class _Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.out = nn.Linear(6, 32).requires_grad_(False), nn.Linear(32, 3)
        self.down, self.up = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        self.mix = nn.Linear(32, 32).requires_grad_(False)

    def forward(self, x):
        x = F.silu(self.frozen(x))
        return self.out(self.mix(x) + self.up(self.down(F.dropout(x, 0.1))) * 2).tanh()


def frozen_layers_with_a_low_rank_term():
    return classify(_Adapted(), batches(12, 7, (6,)))
