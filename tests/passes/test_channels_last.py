import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.passes import channels_last

pytestmark = pytest.mark.usefixtures("every_pass_applies")


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def write_through_a_view(x):
    x = x + 1
    x[:, 0].mul_(2)
    return x


STEPS = {
    "view": lambda x: x.view(len(x), -1).view(x.shape) if x.is_contiguous() else x,
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout2d": lambda x: F.dropout2d(x, 0.5),
    "noise": lambda x: x + torch.rand_like(x),
    "relu in place": lambda x: F.relu(x + 0.1, inplace=True),
    "residual": lambda x: x + x.tanh(),
    "gate": lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(),
    "max pool": lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    "pool with indices": lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)[0],
    "average pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 0, 0, 1), mode="replicate"),
    "cat": lambda x: torch.cat([x, x.tanh()], 3),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True, eps=0.1),
    "group norm": lambda x: F.group_norm(x, 1, eps=0.1),
    "norm of a viewed input": lambda x: F.group_norm(x, 1, eps=0.1) + x.flatten().mean(),
    "transpose": lambda x: x.transpose(2, 3),
    "write through a view": write_through_a_view,
    "custom function": lambda x: Identity.apply(x),
}
INPUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "expanded rows": lambda x: x[:1].expand_as(x),
    "expanded channels": lambda x: x[:, :1].expand_as(x),
    "transposed": lambda x: x.transpose(2, 3),
}


class Chain(nn.Module):
    def __init__(self, steps, channels=3, kernel=3):
        super().__init__()
        self.steps = steps
        self.conv = nn.Conv2d(channels, channels, kernel, padding=kernel // 2)

    def forward(self, x):
        x = self.conv(x)
        for step in self.steps:
            x = self.conv(x) if step == "conv" else STEPS[step](x)
        return x


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    steps=st.lists(st.sampled_from(["conv", *STEPS]), max_size=5),
    shape=st.tuples(st.integers(2, 3), *[st.integers(1, 3)] * 3),
    kernel=st.sampled_from([1, 3]),
    layout=st.sampled_from(list(INPUTS)),
    already_nhwc=st.booleans(),
)
def test_any_chain_of_layers_gives_plain_values(both, steps, shape, kernel, layout, already_nhwc):
    def function(model, x):
        output = model(INPUTS[layout](x))
        (output * torch.randn(output.shape)).sum().backward()
        return output, output.is_contiguous(), x.grad, [p.grad for p in model.parameters()]

    torch.manual_seed(0)
    model = Chain(steps, shape[1], kernel).double()
    if already_nhwc:
        model.to(memory_format=torch.channels_last)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_close(*both(function, model, x, channels_last=True), atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_dropout_after_any_layer_draws_the_plain_mask(both, step, mode):
    def function(model, x):
        with mode():
            return model(x)

    torch.manual_seed(0)
    results = both(function, Chain([step, "dropout"]), torch.randn(2, 3, 4, 4))
    assert_close(*results, check_stride=True)


def test_layers_really_get_nhwc_and_view_still_works():
    class Net(Chain):
        def forward(self, x):
            x = F.max_pool2d(F.relu(self.conv(x)), 2)
            return x.is_contiguous(memory_format=torch.channels_last), x.view(len(x), -1)

    model, x = Net([]), torch.randn(2, 3, 4, 4)
    was_nhwc, output = accelerate(lambda: model(x), disable="graph")()
    assert was_nhwc
    assert_close(output, model(x)[1])


def test_a_tensor_that_forward_keeps_anywhere_has_the_plain_layout():
    kept = []

    class Net(Chain):
        def forward(self, x):
            self.pair = (self.conv(x), self.conv(x))
            kept.append(self.conv(self.pair[0]).relu())
            return Identity.apply(self.conv(kept[0]))

    model = Net([])
    output = accelerate(lambda: model(torch.randn(2, 3, 4, 4)))()
    assert all(tensor.is_contiguous() for tensor in (*model.pair, *kept, output))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may not tell who holds it")
def test_what_only_autograd_holds_is_not_copied_back(monkeypatch):
    copies, copy = [], channels_last._nchw_copy
    monkeypatch.setattr(channels_last, "_nchw_copy", lambda t: copies.append(1) or copy(t))
    model = Chain(["relu in place", "conv", "batch norm", "conv", "max pool"])
    accelerate(lambda: model(torch.randn(2, 3, 4, 4)), disable="graph")()
    assert len(copies) == 1


def test_hooks_see_what_they_see_in_plain(both):
    def function(model, x):
        seen = []
        model[0].register_forward_hook(lambda module, args, output: seen.append(output))
        model[0].register_full_backward_hook(lambda module, into, out: seen.append(out[0]))
        model(x).sum().backward()
        return [tensor.view(2, -1) for tensor in seen]

    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Dropout(), nn.Conv2d(3, 3, 1))
    assert_close(*both(function, model, torch.randn(2, 3, 4, 4, requires_grad=True)))


def test_one_step_of_a_convolution_of_ones_is_exact():
    @accelerate(channels_last=True)
    def step(model, optimizer):
        rows = [[1.0, 0, 1, 0], [1, 0, 2, 0], [0, 3, 1, 0], [1, 1, 2, 1]]
        output = model(torch.tensor(rows).view(4, 2, 1, 2))
        F.mse_loss(output.view(4), torch.tensor([0.0, 1, 0, 1])).backward()
        optimizer.step()

    model = nn.Conv2d(2, 1, (1, 2), bias=False)
    nn.init.ones_(model.weight)
    step(model, torch.optim.SGD(model.parameters(), lr=0.25))
    assert "channels_last" in step.report.applied
    assert model.weight.view(-1).tolist() == [0, -1, -1.25, 0.5]


@pytest.mark.parametrize(
    ("model", "flag", "reason"),
    [
        (nn.Linear(2, 2), True, "no 2-D convolution"),
        (nn.Conv2d(1, 1, 1), False, "channels_last=False"),
        (nn.Conv2d(1, 1, 1).double(), "auto", "the model is float64"),
    ],
)
def test_the_report_says_why_it_was_skipped(model, flag, reason):
    fast = accelerate(
        lambda model: model(torch.ones(1, 1, 2, 2).to(model.weight)), channels_last=flag
    )
    fast(model)
    assert reason in fast.report.skipped["channels_last"]


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        self.inner = self.first(x).tanh()
        return (self.second(self.inner) + self.inner + x).tanh()


def test_every_gradient_that_the_loop_can_see_is_nchw(both):
    def function(model, x):
        seen = []
        model.second.register_full_backward_hook(lambda _, *grads: seen.extend(sum(grads, ())))
        score = model(x).square().sum()
        model.inner.register_hook(seen.append)
        grads = torch.autograd.grad(score, [x, model.inner, model.first.weight])
        return [(grad, grad.stride()) for grad in (*grads, *seen)]

    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    torch.testing.assert_close(*both(function, Watched(), x, channels_last=True))
