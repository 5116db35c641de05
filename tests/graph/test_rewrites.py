"""What is written out by hand is fused as the built-in layers are."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from models import gradients, learn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nano_accel import accelerate
from nano_accel.graph import cache
from nano_accel.ops import convolution


class Written(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x):
        return self.function(x * 1.5, *self.weights) * 2


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def attention(x, bias):
    scores = (x @ x.transpose(-1, -2)) / 4 + bias
    scores = scores.masked_fill(torch.ones(10, 10).triu(1).bool(), -math.inf)
    return F.dropout(F.softmax(scores, dim=-1), 0.2) @ x


def grouped(x, weight):
    key = (x[:, :1] @ weight)[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
    return F.scaled_dot_product_attention(x, key, key, is_causal=True)


def block(x, weight, scale, shift):
    y = F.batch_norm(F.conv2d(F.pad(x, (0, 2, 1, 1)), weight), None, None, scale, shift, True)
    y += x
    return F.relu(y, inplace=True)


def windows(x, bias):
    mask = torch.ones(1, 3, 1, 10, 10).triu(1) * -100
    scores = (x @ x.mT + bias).view(1, 3, 2, 10, 10) + mask
    return scores.view(-1, 2, 10, 10).softmax(-1) @ x


def ghost(x, weight):
    y = torch.cat([x, F.conv2d(x, weight)], 1)[:, :4]
    y += 1
    return y.roll(1, -1).flip(2)


def messages(x, weight):
    source, target = torch.arange(30).view(2, 15) % 2
    return torch.zeros_like(x[0]).index_add_(0, target, x[0][source] * weight)


CASES = {
    "gelu": (lambda x, _: gelu(x), [(1,)], ["mul+mul+pow+mul+add+mul+tanh+add+mul+mul"]),
    "rms norm": (
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        [(8,)],
        ["mul+pow+mean+add+rsqrt+mul+mul+mul"],
    ),
    "swiglu": (
        lambda x, a, b: F.silu(x @ a) * (x @ b),
        [(8, 8), (8, 8)],
        ["mul", "linear", "linear", "silu+mul+mul"],
    ),
    "rotary": (
        lambda x, w: x * w + torch.cat([-x[..., 4:], x[..., :4]], -1),
        [(8,)],
        ["mul+mul+rotate_half+add+mul"],
    ),
    "attention": (
        attention,
        [(2, 10, 10)],
        ["mul", "transpose", "attention+dropout+mask+bias", "mul"],
    ),
    "windows": (
        windows,
        [(2, 10, 10)],
        ["mul", "repeat", "transpose", "attention+addend+bias", "mul"],
    ),
    "no cut": (ghost, [(2, 2, 1, 1)], ["mul", "conv2d", "cat", "add", "roll", "flip", "mul"]),
    "instance norm and PReLU": (
        lambda x, slopes: F.prelu(F.instance_norm(x), slopes),
        [(2,)],
        ["mul", "view", "group_norm+prelu+mul"],
    ),
    "grouped heads": (grouped, [(8, 8)], ["mul", "__getitem__", "linear", "attention", "mul"]),
    "residual block": (
        block,
        [(2, 2, 3, 3), (2,), (2,)],
        ["mul", "pad+conv2d", "batch_norm+add+relu+mul"],
    ),
    "messages": (messages, [(15, 1, 1)], ["mul", "__getitem__", "gather+scale+scatter", "mul"]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_becomes_few_calls_with_plains_result(as_plain, capsys, monkeypatch, name):
    monkeypatch.setenv(cache.PRINT_VARIABLE, "1")
    function, shapes, expected = CASES[name]
    as_plain(learn, Written(function, *shapes), torch.randn(3, 2, 10, 8, requires_grad=True))
    recorded, rewritten = capsys.readouterr().err.split("Rewritten:")
    calls = re.findall(r"= (\S+)\(", rewritten)
    service = "input", "snapshot", "channels_last", "contiguous_gradient"
    assert [each for each in calls if each not in service] == expected
    assert "+" not in recorded


def test_plans_are_reused_and_bounded(as_plain, monkeypatch):
    def function(model):
        return [learn(model, torch.ones(rows, 8))[0] for rows in (*range(1, 40), 39, 39)]

    made, make = [], cache.Plan
    monkeypatch.setattr(cache, "_MOST_NODES", 50)
    monkeypatch.setattr(cache, "Plan", lambda *given: made.append(1) or make(*given))
    monkeypatch.setattr(cache, "for_passes", lambda passes: own.setdefault(0, cache.Cache(passes)))
    own = {}
    as_plain(function, Written(lambda x, w: gelu(x @ w), (8, 8)))
    monkeypatch.undo()
    assert len(made) == 39 and len(own[0]._plans) < 5


@pytest.mark.parametrize("channels", [1, 3])
def test_pytorchs_convolution_gives_nhwc_too(as_plain, monkeypatch, channels):
    monkeypatch.setattr(convolution, "candidates", lambda *given, **settings: None)
    model = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.MaxPool2d(2))
    report = as_plain(learn, model, torch.randn(2, channels, 8, 8))
    assert "pooling" in report.operators  # ours takes only NHWC


def kept_bias(x, table, keep):
    return (x @ x.mT * 0.3 + keep(table + torch.ones(10, 10).triu(1))).softmax(-1) @ x


def kept_filled_bias(x, table, keep):
    bias = keep((table * 2).masked_fill(torch.ones(10, 10).triu(1).bool(), -1e4))
    return F.scaled_dot_product_attention(x, x, x, keep(bias.clone()))


def kept_scores(x, table, keep):
    scores = keep(keep(keep(x @ keep(x.mT)) / 3) + table)
    scores = keep(scores.masked_fill(torch.ones(10, 10).triu(1).bool(), -math.inf))
    return keep(F.dropout(keep(scores.softmax(-1)), 0.2)) @ x


def kept_heads(x, table, keep):
    key = keep(keep(keep(x[:, :1].tanh()[:, :, None]).expand(-1, -1, 2, -1, -1)).reshape(x.shape))
    return F.scaled_dot_product_attention(x, key, key, table)


def kept_halves(x, table, keep):
    return x * table[0, 0, :8] + keep(torch.cat([keep(-keep(x[..., 4:])), keep(x[..., :4])], -1))


def kept_low_rank(x, table, keep):
    hidden = keep(keep(F.dropout(x, 0.2)) @ table[0, :8, :2])
    return keep(keep(hidden @ table[1, :2, :8]) * 0.3) + x


def kept_messages(x, table, keep):
    source, target = torch.arange(20).view(2, 10) % 3
    messages = keep(keep(x[source]) * table[0, :, :1, None, None])
    return torch.zeros(x.shape).index_add(0, target, messages)


def kept_images(x, table, keep):
    y = keep(F.conv2d(keep(F.pad(x, (0, 2, 1, 1))), table[:, :6, :3].reshape(2, 2, 3, 3)))
    return keep(keep(F.batch_norm(y, None, None, training=True)) + x).relu()


def kept_epilogue(x, table, keep):
    return keep(keep(keep(x.flatten(0, 2) @ table[0, :8, :8]).view(x.shape)).tanh()) + x


class Keeping(nn.Module):
    """Returns one of the values in between too: the one that is offered in turn `turn`."""

    def __init__(self, function, turn):
        super().__init__()
        self.function, self.turn = function, turn
        self.table = nn.Parameter(torch.randn(2, 10, 10) / 3)

    def forward(self, x):
        offered = []
        output = self.function(x * 1.5, self.table, lambda each: offered.append(each) or each)
        return output * 2, offered[self.turn % len(offered)]


@pytest.mark.parametrize("turn", range(7))
@pytest.mark.parametrize(
    "function",
    [
        *(kept_bias, kept_filled_bias, kept_scores, kept_heads, kept_halves, kept_low_rank),
        *(kept_messages, kept_images, kept_epilogue),
    ],
)
def test_a_value_that_python_holds_gets_its_gradient(as_plain, function, turn):
    def gradients(model, x):
        output, kept = model(x)
        return torch.autograd.grad(output.square().sum() / 100, [kept, x, model.table])

    x = torch.randn(3, 2, 10, 8, requires_grad=True)
    assert "graph" in as_plain(gradients, Keeping(function, turn), x).uses


@pytest.mark.parametrize("queries", [1, 10])
@pytest.mark.parametrize(
    "then", [lambda y, x: y @ x.mT, lambda y, x: y @ x[0, 0, :2].T @ x[0, 0, :2]]
)
def test_attention_with_dropout_is_not_taken_for_dropout(as_plain, monkeypatch, queries, then):
    monkeypatch.setattr("nano_accel.graph.rewrites.attention._FEWEST_QUERIES", 8)

    def glimpse(x, weight):
        x = x * weight
        return then(F.scaled_dot_product_attention(x[:, :, :queries], x, x, dropout_p=0.2), x) / 30

    assert "graph" in as_plain(learn, Written(glimpse, ()), torch.randn(3, 2, 10, 8)).uses


def test_an_assertion_cuts_no_graph(as_plain):
    def function(x, w):
        torch._assert(x.dim() == 2, "it is no matrix")
        return gelu(x @ w)

    assert not as_plain(learn, Written(function, (8, 8)), torch.randn(4, 8)).cuts


def selected(x):
    qkv = x.view(3, 10, 3, 2, 8).permute(2, 0, 3, 1, 4)
    return qkv[0], qkv[1], qkv[2]


TILINGS = {
    "selected": selected,
    "unbound": lambda x: x.view(3, 10, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(),
    "split": lambda x: [y.view(3, 10, 2, 8).transpose(1, 2) for y in x.split(16, -1)],
    "in another order": lambda x: selected(x)[::-1],
    "overlapping": lambda x: [
        x[..., n : n + 16].unflatten(2, (2, 8)).transpose(1, 2) for n in (0, 8, 16)
    ],
}


class Stopping(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


USES = {
    "attention": F.scaled_dot_product_attention,
    "a scaled query": lambda q, k, v: F.scaled_dot_product_attention(q * q, k, v),
    "a part without a gradient": lambda q, k, v: F.scaled_dot_product_attention(q, k.detach(), v),
    "a part twice": lambda q, k, v: F.scaled_dot_product_attention(q, k, v) + v,
    "one gradient for all": lambda q, k, v: q + k + v,
    "no gradient": lambda q, k, v: Stopping.apply(q * k * v),
}


@pytest.mark.parametrize("again", [False, True], ids=["once", "to the second order"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("tiling", TILINGS)
def test_views_that_tile_a_value_give_plains_gradient(as_plain, tiling, use, again):
    def train(model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(x := torch.randn(3, 10, 8, requires_grad=True)).square().mean()
        (slope,) = torch.autograd.grad(loss, x, create_graph=again, allow_unused=True)
        if again and slope is not None:
            slope.square().sum().backward()
        return slope, gradients(model)

    torch.manual_seed(0)
    as_plain(train, Written(lambda x, w: USES[use](*TILINGS[tiling](x @ w)), (8, 48)))


@pytest.mark.parametrize("tiling", ["selected", "unbound", "split", "in another order"])
def test_attention_writes_it_with_no_copy(tiling):
    def train():
        loss = model(torch.randn(3, 10, 8)).sum()
        with torch.profiler.profile(record_shapes=True) as profile:
            loss.backward()
        moves = "aten::copy_", "aten::cat", "aten::add_", "aten::add"
        return [each.input_shapes for each in profile.events() if each.name in moves]

    model = Written(lambda x, w: USES["attention"](*TILINGS[tiling](x @ w)), (8, 48))
    assert not [shapes for shapes in accelerate(train)() if math.prod(shapes[0]) >= 3 * 10 * 16]
