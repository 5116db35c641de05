"""Against the real package, which `make test-ipex` installs."""

import copy
import importlib.util
import io
import subprocess
import sys

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.backends.ipex import ipex_import
from nano_accel.graph import barriers

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec(ipex_import.NAME), reason="make test-ipex"),
    pytest.mark.filterwarnings("ignore:This CPU has no native"),
]
needs_bf16 = pytest.mark.skipif(not ipex_import.has_bf16(), reason="IPEX has no bf16 on this CPU")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, 2, groups=8)
        self.first, self.second, self.third = nn.Linear(32, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.depthwise(F.relu_(self.norm(self.conv(x))))
        x = F.dropout(self.first(x.view(len(x), -1)), 0.2, self.training)
        return self.third(self.second(x).tanh_())


def make():
    def train(model, optimizer, schedule, batches):
        losses = []
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            if len(losses) == 2:
                file = io.BytesIO()
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                twin = copy.deepcopy(model)
        saved = torch.load(io.BytesIO(file.getvalue()))
        model.second.load_state_dict(twin.second.state_dict())
        with torch.no_grad():
            return losses, saved, twin, model.eval()(x)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = [(torch.randn(7, 3, 6, 6), torch.randint(8, (7,))) for _ in range(4)]
    return train, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), batches


def check(make, workers, tolerance=1e-4, **flags):
    return oracle.check(
        make, workers, dtype=torch.float32, tolerance=tolerance, use_ipex=True, **flags
    )


@pytest.mark.filterwarnings("error::UserWarning")  # a scheduler's, if `step` were replaced
@pytest.mark.parametrize("precision", [None, pytest.param("bf16", marks=needs_bf16)])
@pytest.mark.parametrize("processes", [1, 2])
def test_it_leaves_what_plain_leaves_even_in_mid_call(processes, precision):
    report = check(make, processes, 0.05 if precision else 1e-4, precision=precision)
    assert "runs 4 shapes" in report.applied["use_ipex"]
    assert report.skipped["matmul"] == "it conflicts with use_ipex"


@needs_bf16
def test_each_weights_gradient_in_bf16_is_near_float32s():
    def gradients(model, x):
        torch.manual_seed(0)
        model(x).square().sum().backward()
        return [each.grad for each in model.parameters() if each.dim() > 1]

    torch.manual_seed(0)
    model, x = Net(), torch.randn(64, 3, 6, 6)
    fast = accelerate(gradients, use_ipex=True, precision="bf16")
    for ours, plain in zip(fast(copy.deepcopy(model), x), gradients(model, x), strict=True):
        assert (ours - plain).norm() < 0.2 * plain.norm()


@pytest.mark.parametrize("channels_last", [False, True])
def test_view_works_in_either_layout(channels_last):
    check(make, 1, channels_last=channels_last)


@pytest.mark.parametrize("precision", [32, pytest.param("bf16", marks=needs_bf16)])
def test_its_kernels_really_run(precision, monkeypatch):
    assert ipex_import.obstacle() is None
    package, dtypes = ipex_import.package(), set()
    optimize = package.optimize
    monkeypatch.setattr(
        package, "optimize", lambda *a, **k: dtypes.add(k["dtype"]) or optimize(*a, **k)
    )
    train, *objects = make()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accelerate(train, use_ipex=True, precision=precision)(*objects)
    assert dtypes == {torch.float32 if precision == 32 else torch.bfloat16}
    kernels = ("convolution_forward", "convolution_backward", "ipex_linear", "linear_backward")
    assert {f"torch_ipex::{name}" for name in kernels} <= {e.name for e in profile.events()}


@st.composite
def layers(draw):
    small, bias = st.integers(1, 3), draw(st.booleans())
    dims = draw(st.sampled_from([0, 2, 2, 3]))
    if not dims:
        shape = draw(st.lists(small, min_size=1, max_size=4))
        return nn.Linear(shape[-1], draw(st.integers(1, 40)), bias), torch.randn(shape)
    groups = draw(small)
    channels = [groups * draw(st.sampled_from([1, 2, 17])) for _ in range(2)]
    geometry = [draw(st.tuples(*[st.integers(low, 2)] * dims)) for low in (1, 1, 0, 1)]
    mode = draw(st.sampled_from(["zeros", "zeros", "reflect"]))
    layer = (nn.Conv2d if dims == 2 else nn.Conv3d)(*channels, *geometry, groups, bias, mode)
    x = torch.randn(draw(small), channels[0], *[4] * dims)
    layout = torch.channels_last if dims == 2 else torch.channels_last_3d
    return layer, x.to(memory_format=layout) if draw(st.booleans()) else x


@settings(max_examples=150, phases=[Phase.generate])
@given(layers(), st.booleans(), st.booleans())
def test_any_layer_has_plains_values_layout_and_derivatives(both, case, twice, frozen):
    def derivatives(layer, x):
        output = layer(x.requires_grad_())
        (grad,) = torch.autograd.grad(output.sin().sum(), x, create_graph=twice, retain_graph=True)
        (output.cos().sum() + grad.square().sum()).backward()
        return output, output.is_contiguous(), x.grad, [p.grad for p in layer.parameters()]

    case[0].weight.requires_grad_(not frozen)
    plain, ours = both(derivatives, *case, use_ipex=True, channels_last=False)
    oracle.assert_same(ours, plain, 2e-3)


@pytest.mark.parametrize("x", [torch.ones(1, 4, 5, 5), torch.ones(1, 3, 2, 2)])
def test_a_wrong_input_gets_pytorchs_own_error(x):
    with pytest.raises(RuntimeError, match="expected input|Kernel size can't be greater"):
        accelerate(lambda layer: layer(x), use_ipex=True)(nn.Conv2d(3, 2, 3))


@pytest.mark.parametrize("processes", [1, 2])
def test_sparse_training_is_as_without_it(processes):
    def trained(**flags):
        return oracle.outcome(make, accelerate(sparsity=0.5, **flags), torch.float32)[0]

    ours = trained(use_ipex=True, num_processes=processes)
    oracle.assert_same(ours["returned"][0], trained()["returned"][0], 1e-4)
    assert (ours["args"][0].second.weight == 0).float().mean() == 0.5


def test_a_failing_optimize_gives_one_warning_and_the_same_result(monkeypatch):
    assert ipex_import.obstacle() is None
    monkeypatch.setattr(ipex_import.package(), "optimize", lambda *a, **k: 1 / 0)
    with pytest.warns(NanoAccelWarning, match="optimize raised ZeroDivisionError") as caught:
        check(make, 1, shared=False)
    assert len(caught) == 1


def test_its_patches_in_python_are_undone():
    script = """
import logging, torch, nano_accel
def state():
    return (torch.Tensor.numpy, torch.Tensor.__format__, torch.embedding_bag, torch.jit.trace,
        torch.fx.Tracer.trace, torch.cpu.amp.GradScaler, logging.getLoggerClass(),
        [*logging.root.handlers], vars(torch.distributions.Distribution).copy())
before = state()
call = nano_accel.accelerate(lambda layer: layer(torch.ones(2, 2)), use_ipex=True)
call(torch.nn.Linear(2, 2))
assert state() == before and "runs 1 shapes" in call.report.applied["use_ipex"]
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b""


@pytest.mark.usefixtures("kernels")
def test_later_calls_have_the_graph_and_are_shared():
    check(make, 1)
    oracle.check(make, 2, dtype=torch.float32, tolerance=1e-4)
    assert barriers.obstacle() is None
