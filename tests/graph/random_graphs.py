"""Seeded random models. Each choice depends only on the seed and on shapes."""

import random

import torch
import torch.nn.functional as F
from torch import nn


def _like(r, pool, x):
    """A value that can be broadcast to `x`."""
    same = [y for y in pool.values if y.shape == x.shape]
    shape = [size if r.random() < 0.6 else 1 for size in x.shape][r.randrange(x.dim()) :]
    return r.choice([r.choice(same), r.choice(same), pool.weight(*shape), r.choice([0.5, -2, 3])])


def _flags(pool, shape):
    return torch.rand(shape, generator=pool.generator) < 0.7


def _rms_norm(r, pool, x):
    return pool.weight(x.shape[-1]) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2))


def _rotated(r, pool, x):
    half = x.shape[-1] // 2
    return x * 0.6 + torch.cat((-x[..., half:], x[..., :half]), -1) * pool.weight(x.shape[-1])


def _attention(r, pool, x):
    count, length, width = x.shape
    heads = r.choice([n for n in (1, 2, 4) if width % n == 0])
    q, k, v = (
        F.linear(x, pool.weight(width, width)).view(count, length, heads, -1).transpose(1, 2)
        for _ in range(3)
    )
    if heads > 1 and r.random() < 0.3:
        k, v = (y[:, :1, None].expand(-1, -1, heads, -1, -1).reshape(q.shape) for y in (k, v))
    mask = (torch.arange(length) < 1 + torch.arange(count)[:, None] * 2)[:, None, None]
    bias, p, kind = pool.weight(1, heads, length, length), r.choice([0.0, 0.25]), r.randrange(9)
    added = torch.where(mask, 0, -1e30)
    if kind < 5:
        given = [None, mask, added, torch.where(mask, bias, -1e30).contiguous(), bias + added][kind]
        y = F.scaled_dot_product_attention(q, k, v, given, p, given is None and r.random() < 0.5)
    else:
        scores = q @ k.transpose(-1, -2) / 2
        scores = scores + bias if kind % 2 else scores
        scores = scores.masked_fill(~mask, -torch.inf) if kind < 7 else scores + added
        y = F.dropout(scores.softmax(-1), p) @ v
    return y.transpose(1, 2).reshape(x.shape)


def _convolution(r, pool, x):
    size, out, channels = r.choice([1, 3]), r.choice([4, 16]), x.shape[1]
    convolve, sides = (F.conv1d, [size]) if x.dim() == 3 else (F.conv2d, [size, size])
    if r.random() < 0.2:
        transposed = F.conv_transpose1d if x.dim() == 3 else F.conv_transpose2d
        return transposed(x, pool.weight(channels, out, *sides), padding=size // 2)
    if r.random() < 0.4:
        x = F.pad(x, (1, 0, 0, 1)[: 2 * len(sides)])
    bias = r.choice([None, pool.weight(out)])
    return convolve(x, pool.weight(out, channels, *sides), bias, r.choice([1, 1, 2]), size // 2)


def _batch_norm(r, pool, x):
    running = pool.buffer(x.shape[1]), pool.buffer(x.shape[1])
    affine = r.choice([(None, None), (pool.weight(x.shape[1]), pool.weight(x.shape[1]))])
    return F.batch_norm(x, *running, *affine, r.random() < 0.7, 0.1, 0.1)


def _messages(r, pool, x):
    source, target = torch.randint(len(x), (2, 20), generator=pool.generator)
    messages = x[source] if r.random() < 0.5 else x.index_select(0, source)
    if r.random() < 0.7:
        messages = messages * pool.weight(
            *r.choice([(20, *[1] * (x.dim() - 1)), (20, *x.shape[1:-1], 1)])
        )
    if r.random() < 0.5:
        return torch.zeros(x.shape).index_add_(0, target, messages)
    index = target.view(-1, *[1] * (x.dim() - 1)).expand_as(messages)
    return x.new_zeros(x.shape).scatter_add_(0, index, messages)


def _loss(r, pool, x):
    logits = F.linear(x, pool.weight(11, x.shape[-1])).view(-1, 11)
    labels = torch.randint(11, logits.shape[:1], generator=pool.generator)
    labels[1:].masked_fill_(_flags(pool, len(labels) - 1), -100)
    options = {
        "reduction": r.choice(["mean", "sum", "none"]),
        "label_smoothing": r.choice([0, 0.1]),
    }
    pool.results.append(F.cross_entropy(logits, labels, **options))


def _hooked(r, pool, x):
    if x.requires_grad and r.random() < 0.5:
        x.register_hook(lambda grad, seen=pool.seen: seen.append(grad.clone()) or grad * 2)
    elif x.requires_grad:
        x.retain_grad()
        pool.retained.append(x)


def _changed_behind_autograd(r, pool, x):
    with torch.no_grad():
        r.choice([x, *pool.parameters[-2:]]).mul_(0.9)


def _without_gradient(r, pool, x):
    with torch.no_grad():
        return torch.sigmoid(x) * 2


# With how often each is drawn. They take a `Random`, the pool, and one of its values.
OPERATIONS = {
    "linear": (
        8,
        lambda r, p, x: F.linear(x, p.weight(n := r.choice([8, 16, 20]), x.shape[-1]), p.weight(n)),
    ),
    "matmul": (2, lambda r, p, x: x @ p.weight(x.shape[-1], 8)),
    "addmm": (
        1,
        lambda r, p, x: torch.addmm(p.weight(8), x.flatten(0, -2), p.weight(x.shape[-1], 8)),
    ),
    "add": (4, lambda r, p, x: x + _like(r, p, x)),
    "subtract": (1, lambda r, p, x: _like(r, p, x) - x),
    "multiply": (3, lambda r, p, x: x * _like(r, p, x)),
    "divide": (1, lambda r, p, x: _like(r, p, x) / (x.square() + 1)),
    "activation": (6, lambda r, p, x: r.choice(_ACTIVATIONS)(x)),
    "where": (1, lambda r, p, x: torch.where(_flags(p, x.shape[-1:]), x, _like(r, p, x))),
    "masked_fill": (1, lambda r, p, x: x.masked_fill(_flags(p, x.shape), 0.5)),
    "dropout": (2, lambda r, p, x: F.dropout(x, 0.3, True, r.random() < 0.2)),
    "layer_norm": (
        2,
        lambda r, p, x: F.layer_norm(
            x, x.shape[-1:], p.weight(x.shape[-1]), p.weight(x.shape[-1]), 0.1
        ),
    ),
    "rms_norm": (1, _rms_norm),
    "variance": (
        1,
        lambda r, p, x: (
            (x - x.mean(-1, True)) / (x.var(-1, keepdim=True, unbiased=False) + 0.1).sqrt()
        ),
    ),
    "softmax": (1, lambda r, p, x: x.softmax(r.choice([-1, -1, 0]))),
    "rotated": (1, _rotated),
    "transpose": (2, lambda r, p, x: x.transpose(r.randrange(x.dim()), r.randrange(x.dim()))),
    "reshape": (
        2,
        lambda r, p, x: r.choice(
            [
                lambda: x.flatten(0, 1).unsqueeze(1),
                lambda: x.view(len(x), -1),
                lambda: x.reshape(len(x), 2, -1),
            ]
        )(),
    ),
    "slice": (
        2,
        lambda r, p, x: r.choice(
            [lambda: x[:, 1:], lambda: x[:, 0], lambda: x[..., ::2], lambda: x[:1]]
        )(),
    ),
    "split": (1, lambda r, p, x: torch.mul(*x.chunk(2, r.choice([0, -1])))),
    "cat": (1, lambda r, p, x: torch.cat([x, x.tanh()], r.randrange(x.dim()))),
    "copy": (2, lambda r, p, x: r.choice([x.contiguous, x.clone, x.detach, x.float])()),
    "in place": (
        3,
        lambda r, p, x: r.choice(
            [x.relu_, x.tanh_, lambda: x.add_(_like(r, p, x)), lambda: x.mul_(_like(r, p, x))]
        )(),
    ),
    "assign": (0.5, lambda r, p, x: x.__setitem__(0, 0.25)),
    "attention": (4, _attention),
    "convolution": (4, _convolution),
    "batch_norm": (2, _batch_norm),
    "group_norm": (
        1,
        lambda r, p, x: F.group_norm(
            x.contiguous(), 2, p.weight(x.shape[1]), p.weight(x.shape[1]), 0.1
        ),
    ),
    "pooling": (
        1,
        lambda r, p, x: r.choice([F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d])(
            x, r.choice([1, 2])
        ),
    ),
    "messages": (1.5, _messages),
    "loss": (1.5, _loss),
    "unknown": (0.5, lambda r, p, x: x.cumsum(-1) / 4),
    "read": (0.3, lambda r, p, x: p.results.append(torch.tensor(x.tolist()))),
    "statistics": (
        0.3,
        lambda r, p, x: p.results.append(sum(each.sum() for each in p.buffers) + torch.zeros(())),
    ),
    "hook": (1, _hooked),
    "behind autograd": (0.4, _changed_behind_autograd),
    "no_grad": (0.4, _without_gradient),
}
_ACTIVATIONS = [
    *(F.relu, F.relu6, F.gelu, F.silu, F.leaky_relu, F.hardswish, F.elu, torch.tanh, torch.erf),
    *(torch.sigmoid, torch.abs, torch.sin, lambda x: x.clamp(-0.5, 1), lambda x: (-x.abs()).exp()),
    lambda x: F.gelu(x, approximate="tanh"),
]


class RandomModel(nn.Module):
    """Its first call makes its weights, which later calls use in the same order."""

    def __init__(self, seed, nudge=0.0):
        """Its weights and its input are off by about `nudge` of their values."""
        super().__init__()
        self.nudge = nudge
        self.seed, self.anchor, self.made = seed, nn.Parameter(torch.zeros(1)), []

    def weight(self, *shape, learns=True):
        place = len(self.parameters_used) + len(self.buffers_used)
        if place == len(self.made):
            values = torch.randn(shape, generator=torch.Generator().manual_seed(place))
            values = values / max(values[:1].numel(), 1) ** 0.5 if shape else values
            values = self.nudged(values)
            self.made.append(nn.Parameter(values, place % 5 > 0) if learns else values.abs() + 1)
        (self.parameters_used if learns else self.buffers_used).append(self.made[place])
        return self.made[place]

    def nudged(self, values):
        if self.nudge:
            generator = torch.Generator().manual_seed(round(self.nudge * 1e9))
            values.data.mul_(1 + self.nudge * torch.randn(values.shape, generator=generator))
        return values

    def forward(self, x):
        r, pool = random.Random(self.seed), _Pool(self, x)
        self.parameters_used, self.buffers_used, self.names = pool.parameters, pool.buffers, []
        keeping = random.Random(self.seed + 0.5)
        weights = [weight for weight, _ in OPERATIONS.values()]
        for name in r.choices([*OPERATIONS], weights, k=r.randint(4, 16)):
            x = r.choice([*pool.values[-1:] * 6, *pool.values])
            try:
                y = OPERATIONS[name][1](r, pool, x)
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                self.names.append(f"{name}: {type(error).__name__}")
                continue
            self.names.append(name)
            if y is not None and keeping.random() < 0.08:
                pool.kept.append(y)
            # Most values are dropped, as in real models, and only those can be fused.
            pool.values = [each for each in pool.values[:-1] if r.random() < 0.7] + pool.values[-1:]
            if y is not None and 1 < y.dim() < 5 and y.numel() > 1:
                pool.values[-1:] = [*pool.values[-1:] * (r.random() < 0.3), y]
            x = y = None
        return pool


class _Pool:
    def __init__(self, model, x):
        self.values, self.results, self.seen, self.retained = [x], [], [], []
        self.kept = []
        self.parameters, self.buffers, self.weight = [], [], model.weight
        self.generator = torch.Generator().manual_seed(model.seed)

    def buffer(self, size):
        return self.weight(size, learns=False)
