"""Each sharding rule, in real workers: the values, strides and gradients are plain's."""

import contextlib

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nano_accel.distributed.split import partition
from nano_accel.distributed.split.rules import RULES, pointwise
from nano_accel.distributed.split.stage import Stage


class Case(nn.Module):
    """`function(x, weight)` is given rows of 5 x 4 x 6 x 6, and makes weights of any shape."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.rand(6) + 0.5)
        self.pool = nn.Parameter(torch.randn(2000) / 3)

    def forward(self, x):
        def weight(*shape):
            return self.pool[sum(shape) :][: torch.Size(shape).numel()].view(shape)

        return self.function(x * self.scale, weight)


def lstm(x, w, function=torch.lstm, gates=4, **options):
    sizes = (gates * 3, 6), (gates * 3, 3), (gates * 3,), (gates * 3,)
    state = torch.ones(1, 5, 3)
    x = x[:, 0] if options["batch_first"] else x[:, 0].transpose(0, 1)
    given = (state, state) if function is torch.lstm else state, [w(*each) for each in sizes]
    return function(x, *given, True, 1, 0.0, True, False, options["batch_first"])


attention = F.scaled_dot_product_attention
SHARDED = {
    "reshape": lambda x, w: x.view(20, 36).unflatten(1, (6, 6)).unsqueeze(0).squeeze().flatten(),
    "batch inside": lambda x, w: x.permute(1, 0, 2, 3).reshape(20, 36).tanh().view(2, 2, 5, 36),
    "heads": lambda x, w: x.transpose(0, 2).transpose(1, 2).reshape(6, 20, 6).movedim(1, 0).mT,
    "like": lambda x, w: x.view_as(torch.ones(5, 144)).type_as(torch.ones(1).float()).double(),
    "expand": lambda x, w: (
        x[:, :1].expand(5, 3, -1, 6) * x[:, :, None].expand(2, 5, 4, 1, 6, 6).sum((0, 2))
    ),
    "slices": lambda x, w: x[:, 1:, None, ::2][:5, ..., -1].narrow(1, 1, 2).select(2, 0),
    "split": lambda x, w: sum(x.chunk(2, 1)) * x.split([1, 3], dim=1)[0] + x.unbind(1)[2][:, None],
    "join": lambda x, w: torch.stack([torch.cat([x, w(5, 1, 6, 6), torch.ones(0)], 1)] * 2),
    "copies": lambda x, w: (
        x.mT.contiguous().clone().to("cpu").repeat(2, 1, 2, 1, 1) + x.detach()[:, :1]
    ),
    "interleave": lambda x, w: x.repeat_interleave(2, dim=1).flip(1, -1).roll(2, 3).tril(1),
    "pad": lambda x, w: F.pad(F.pad(x, (1, 2)), (1, 1, 1, 1), mode="reflect"),
    "broadcast": lambda x, w: (w(5, 1, 1, 1) * x + w(4, 1, 6)) / (2 + w(3, 1, 1, 1, 1).abs()),
    "masks": lambda x, w: torch.where(x > 0.5, x, w(6)).masked_fill(~(x < 0.9) & (x != 0), 2.0),
    "in place": lambda x, w: (
        F.relu(x.sub_(0.5).mT.reshape(5, -1), inplace=True).clone().mul_(w(144))
    ),
    "dropout": lambda x, w: F.dropout2d(F.dropout(x.transpose(1, 3), 0.3).contiguous(), 0.5),
    "along": lambda x, w: F.glu(F.normalize(x.softmax(1).cumsum(-1)).log_softmax(dim=2), 1),
    "reductions": lambda x, w: (
        x.sum(1).mean(-1, True).amax(1) + x.var((1, 2)) + x.norm(dim=(2, 3)).logsumexp(1, True)
    ),
    "linear": lambda x, w: F.bilinear(F.linear(x, w(3, 6), w(3)), x, w(2, 3, 6)) @ w(2),
    "matmul": lambda x, w: w(6, 6) @ x @ w(4, 6, 3) @ x[..., :3, :],
    "addmm": lambda x, w: torch.addmm(w(3), x.view(-1, 6), w(6, 3), beta=2).mm(w(3, 2)),
    "baddbmm": lambda x, w: torch.baddbmm(w(1, 6, 6), x[:, 0], x[:, 1]).bmm(w(5, 6, 2)),
    "einsum": lambda x, w: torch.einsum("bhij,bhkj,hd->ibkd", x, x, w(4, 2)),
    "convolution": lambda x, w: F.conv_transpose2d(
        F.conv2d(x, w(6, 2, 3, 3), w(6), groups=2), w(6, 2, 2, 2), stride=2
    ),
    "NHWC": lambda x, w: F.max_pool2d(
        F.conv2d(x.contiguous(memory_format=torch.channels_last), w(6, 4, 1, 1)), 2
    ),
    "1-D and 3-D": lambda x, w: F.conv1d(
        F.conv3d(x[:, None], w(2, 1, 2, 2, 2)).flatten(2), w(3, 2, 5)
    ),
    "images": lambda x, w: F.unfold(
        F.pixel_shuffle(F.interpolate(F.avg_pool2d(x, 2), scale_factor=2), 2), 3
    ),
    "norms": lambda x, w: F.rms_norm(
        F.layer_norm(F.group_norm(F.prelu(x - 0.5, w(4)), 2, w(4), w(4)), (6, 6), w(6, 6)), (6,)
    ),
    "statistics": lambda x, w: F.instance_norm(x) * F.batch_norm(x, None, None, w(4), w(4), True),
    "attention": lambda x, w: (
        attention(x, x.cos(), x.sin(), w(4, 6, 6))
        + attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
    ),
    "flash's layout": lambda x, w: attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).view(5, -1),
    "dropped attention": lambda x, w: attention(
        x, x[:, :2], x[:, 2:], w(5, 1, 6, 6) > -0.5, 0.3, scale=0.7, enable_gqa=True
    ),
    "lookups": lambda x, w: (
        F.embedding(torch.arange(5) % 3, w(40, 6), 1) * x[:, 0, 0]
        + F.embedding_bag(torch.arange(10).view(5, 2), w(10, 6), mode="max")
    ),
    "lstm": lambda x, w: lstm(x, w, batch_first=True),
    "gru": lambda x, w: lstm(x, w, torch.gru, 3, batch_first=False),
    "cell": lambda x, w: torch.lstm_cell(x[:, 0, 0], (x[:, 1, 1], w(5, 6)), w(24, 6), w(24, 6)),
    "loss": lambda x, w: F.cross_entropy(
        x, torch.arange(180).view(5, 6, 6) % 4, ignore_index=1, reduction="none"
    ),
}
# Each mixes the rows, or is known by their number.
WHOLE = {
    "over the batch": lambda x, w: x.softmax(0) + x.mean(0) + x.sum() + x.cumsum(0) + x.std(0),
    "moved rows": lambda x, w: x.flip(0) + x.roll(1, 0) + x.roll(7) + torch.cat([x[1:], x[:1]]),
    "cut rows": lambda x, w: (
        x.narrow(0, 0, 5) + x.split(5)[0] + x.chunk(1)[0] + x.repeat(2, 1, 1, 1)[:5]
    ),
    "batch apart": lambda x, w: F.linear(x.view(8, 90), w(3, 90)),
    "product over the batch": lambda x, w: (
        x.view(5, -1).T @ x.view(5, -1) + w(144, 5) @ x.view(5, -1)
    ),
    "two ways": lambda x, w: (y := x[:, 0, 0, :5]) + y.T,
    "rows as channels": lambda x, w: F.conv2d(x[:, 0], w(2, 5, 1, 1)),
    "rows as a weight": lambda x, w: F.linear(w(7, 6), x[:, 0, 0]),
    "padded rows": lambda x, w: F.pad(x[:, 0, 0], (0, 0, 1, 1)) + x[:, 0, 0].tril().sum(0),
    "held views": lambda x, w: (x[:, 0], x.view(-1), x[:, :1].expand(5, 4, 6, 6)),
    "mean loss": lambda x, w: F.cross_entropy(
        x[:, 0, 0], torch.tensor([1, 2, 0, 1, 5]), ignore_index=1, label_smoothing=0.1
    ),
}


@pytest.fixture
def parts(monkeypatch):
    """Of the plans that have run."""
    found, plan = [], partition.plan
    monkeypatch.setattr(partition, "plan", lambda *a: found.extend(plan(*a).parts) or plan(*a))
    return found


def check(function, workers):
    def step(model, x):
        outputs = model(x)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        learning = [each for each in outputs if each.requires_grad]
        if learning:
            sum((each * torch.randn(each.shape)).sum() for each in learning).backward()
        strides = [[s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1] for y in outputs]
        aliases = [a.untyped_storage() is b.untyped_storage() for a in outputs for b in outputs]
        return [each.detach() for each in outputs], strides, aliases

    make = lambda: (step, Case(function), torch.rand(5, 4, 6, 6, requires_grad=True))  # noqa: E731
    oracle.check(make, workers)


@pytest.mark.parametrize("name", SHARDED)
def test_it_is_computed_by_rows_in_one_stage(name, workers, parts):
    check(SHARDED[name], workers)
    assert [type(part) for part in parts] == [Stage]
    assert len(parts[0].steps) > 1


@pytest.mark.parametrize("name", WHOLE)
def test_it_runs_whole(name, workers):
    check(WHOLE[name], workers)


def test_every_pointwise_function_is_pointwise(parts, monkeypatch):
    """With the first of these sets of operands that PyTorch takes."""
    monkeypatch.setattr(partition, "_FEWEST_VALUES", 1)

    def applied(function, x, w):
        x = x.clone()
        for others in (), (0.5,), (w(6),), (0.2, 0.7), (w(6), w(6).abs() + 1), (x > 0.5, 1.0):
            with contextlib.suppress(TypeError, RuntimeError), torch.no_grad():
                function(
                    torch.rand(x.shape),
                    *[torch.ones_like(t) if torch.is_tensor(t) else t for t in others],
                )
                break
        else:
            return None
        return function(x, *others)

    def everything(x, w):
        found = (applied(function, x, w) for function in functions)
        return [each.detach() for each in found if torch.is_tensor(each)]

    functions = [each for each, rule in RULES.items() if rule is pointwise._pointwise]
    check(everything, 2)
    shared = {
        step.operation.function for part in parts if type(part) is Stage for step in part.steps
    }
    assert len(shared) > 0.9 * len(functions)
