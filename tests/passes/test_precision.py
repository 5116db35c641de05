import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.system import cpus

pytestmark = pytest.mark.usefixtures("every_pass_applies")


def problem(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(dtype)
    x = torch.randn(16, 4, dtype=dtype)
    return model, torch.optim.Adam(model.parameters(), lr=0.05), x, x.sum(1, keepdim=True)


def train(model, optimizer, x, y, steps=3):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("precision", "inner"), [("bf16", torch.bfloat16), (16, torch.float16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_compute_in_half_precision_and_learning_goes_on(precision, inner, dtype):
    model, *rest = problem(dtype)
    seen = set()
    model[0].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    losses = accelerate(train, precision=precision)(model, *rest, steps=60)
    assert seen == {inner}
    assert losses[-1] < losses[0] / 50
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_bf16_outputs_are_float32_however_they_are_nested():
    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"all": [y], "best": y.max(1)}

    model = Net(2, 2)
    output = accelerate(lambda: model(torch.ones(1, 2)), precision="bf16")()
    assert output["all"][0].dtype is output["best"].values.dtype is torch.float32
    assert output["best"].indices.dtype is torch.int64


def test_a_cpu_without_native_bf16_gets_one_warning(monkeypatch):
    monkeypatch.setattr(cpus, "has_native", lambda dtype: False)
    with pytest.warns(NanoAccelWarning, match="no native bfloat16") as caught:
        accelerate(train, precision="bf16")(*problem())
    assert len(caught) == 1


def test_a_cpu_with_native_bf16_gets_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        accelerate(train, precision="bf16")(*problem())
    assert not caught


def test_a_call_that_autocast_cannot_reach_gets_a_warning():
    model, _, x, _ = problem()
    with pytest.warns(NanoAccelWarning, match="runs in float32"):
        accelerate(lambda: checkpoint(model, x, use_reentrant=False), precision="bf16")()


@pytest.mark.parametrize(
    ("own", "asked"), [(torch.float32, torch.float64), (torch.float64, torch.float32)]
)
def test_a_cast_equals_casting_by_hand_and_back(own, asked):
    model, optimizer, x, y = problem(own)
    twin = copy.deepcopy(model).to(asked)
    expected = train(twin, torch.optim.Adam(twin.parameters(), 0.05), x.to(asked), y.to(asked))
    losses = accelerate(train, precision=asked)(model, optimizer, x, y)
    assert losses == pytest.approx(expected, rel=1e-12 if asked is torch.float64 else 1e-5)
    assert_close(model.state_dict(), twin.to(own).state_dict(), atol=1e-5, rtol=0)
    assert train(model, optimizer, x, y)[-1] < losses[0]


def assign(mine, output):
    mine[torch.arange(2)] = output
    return mine


def into_out(mine, output):
    torch.matmul(output, output, out=mine)
    return mine


def normalise(mine, output):
    F.batch_norm(output, mine[0], mine[1], training=True)
    return mine


@pytest.mark.parametrize(
    "mix",
    [
        lambda mine, output: mine @ output,
        lambda mine, output: output.__rmatmul__(mine),
        lambda mine, output: F.binary_cross_entropy(output.sigmoid(), mine),
        lambda mine, output: F.cross_entropy(output, torch.arange(2), weight=mine[0]),
        lambda mine, output: (mine.lerp_(output, 0.5), mine),
        lambda mine, output: (mine.index_add_(0, torch.arange(2), output), mine),
        lambda mine, output: (mine.add_(output), mine),
        assign,
        into_out,
        normalise,
    ],
)
def test_the_loops_own_float32_tensors_mix_with_float64_outputs(both, mix):
    def function(model):
        return mix(torch.rand(2, 2), model(torch.rand(2, 2)).detach())

    assert_close(*both(function, nn.Linear(2, 2), precision=64), check_dtype=False)


def test_a_real_error_in_mixed_operands_is_still_raised():
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        accelerate(lambda: model(torch.ones(1, 2)) @ torch.ones(3, 3), precision=64)()


def test_parameters_that_share_memory_share_it_during_a_cast_and_after():
    memory = torch.zeros(3)
    model = nn.ParameterList([nn.Parameter(memory[:2]), nn.Parameter(memory[1:])])

    @accelerate(precision=64)
    def add(model):
        for parameter in model:
            parameter.data.add_(1)

    add(model)
    assert memory.tolist() == [1, 2, 1]
    assert model[1].data_ptr() == memory[1:].data_ptr()


def test_replaced_expanded_and_lazy_tensors_come_back_in_their_own_dtype():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(2)
            self.mean, self.ones = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(1).expand(2))

        def forward(self, x):
            self.mean = self.mean + self.ones
            return self.layer(x)

    model = Net()
    assert accelerate(lambda: model(torch.ones(1, 3)), precision=64)().dtype is torch.float64
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    assert model.mean.tolist() == [1, 1]


def test_an_optimizer_made_during_a_cast_works_after_it():
    @accelerate(precision=64)
    def begin(model, x, y):
        optimizer = torch.optim.Adam(model.parameters())
        return optimizer, train(model, optimizer, x, y)

    model, _, x, y = problem()
    optimizer, losses = begin(model, x, y)
    assert optimizer.state[model[0].weight]["exp_avg"].dtype is torch.float32
    assert train(model, optimizer, x, y)[-1] < losses[0]
