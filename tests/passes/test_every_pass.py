"""What must hold whichever passes are in force."""

import contextlib
import copy
import io
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate
from nano_accel.passes.built_in import BUILT_IN
from nano_accel.system import torch_private

pytestmark = pytest.mark.usefixtures("every_pass_applies")
PRECISIONS = [None, 64, 32, 16, "bf16"]
TOLERANCE = {None: 1e-5, 64: 1e-5, 32: 1e-5, 16: 2e-2, "bf16": 1e-1}


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Conv2d(2, 4, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Dropout(0.3))
        self.head = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3))

    def middle(self, x):
        return self.head(self.body(x).view(len(x), -1)).tanh()

    def forward(self, x):
        x = self.stem(x)
        if self.reentrant is None:
            return self.middle(x)
        return checkpoint(self.middle, x, use_reentrant=self.reentrant)


def build():
    torch.manual_seed(0)
    model, data = Net(), TensorDataset(torch.randn(8, 2, 4, 4), torch.randn(8, 3))
    return model, torch.optim.Adam(model.parameters()), DataLoader(data, batch_size=4)


def train(model, optimizer, loader):
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def gradients(model, x):
    model(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def traces(model, optimizer, loader):
    """All that a pass could leave changed, other than values."""
    hooks = torch.optim.Optimizer.step.__globals__
    return (
        [(p.dtype, p.stride(), p.data_ptr()) for p in model.parameters()],
        [sorted(vars(each)) for each in (*model.modules(), optimizer, loader)],
        optimizer.state_dict()["param_groups"],
        len(hooks["_global_optimizer_pre_hooks"]) + len(hooks["_global_optimizer_post_hooks"]),
        DataLoader.__iter__,
        attrgetter(torch_private.ENGINE_ENTRY)(torch),
        torch.is_autocast_enabled("cpu"),
        torch.overrides.has_torch_function((torch.empty(0),)),
        torch.get_num_threads(),
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fails_in", [None, "forward", "backward", "step"])
def test_the_passes_undo_themselves(precision, fails_in):
    objects = model, optimizer, _ = build()
    before = traces(*objects)

    def fail(*args, **kwargs):
        raise KeyError

    def train_then_fail(*objects):
        train(*objects)
        if fails_in == "forward":
            model.head.register_forward_hook(fail)
        elif fails_in == "backward":
            model.stem.weight.register_hook(fail)
        elif fails_in == "step":
            optimizer.register_step_post_hook(fail)
        train(*objects)

    fast = accelerate(train_then_fail, precision=precision, channels_last=True)
    with pytest.raises(KeyError) if fails_in else contextlib.nullcontext():
        fast(*objects)
    assert {"channels_last", "fused", "loader"} <= set(fast.report.applied)
    assert traces(*objects) == before
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    assert {tensor.dtype for tensor in state} == {torch.float32}


@pytest.mark.parametrize("name", [each.name for each in BUILT_IN])
def test_a_pass_can_be_disabled(name):
    fast = accelerate(train, precision=32, disable=name)
    fast(*build())
    assert fast.report.skipped[name] == "disabled"
    assert name not in fast.report.applied


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_inside_the_model_changes_no_gradient(precision, reentrant):
    found = []
    for choice in (None, reentrant):
        torch.manual_seed(0)
        model, x = Net(choice), torch.randn(4, 2, 4, 4)
        accelerate(gradients, precision=precision)(model, x)
        found.append([parameter.grad for parameter in model.parameters()])
    assert_close(*found, atol=TOLERANCE[precision] / 10, rtol=0)


@pytest.mark.filterwarnings("ignore:A model is called from inside")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_the_model_gives_plain_gradients(both, precision, reentrant):
    def function(model, x):
        checkpoint_sequential(model, 2, x, use_reentrant=reentrant).square().mean().backward()
        return model

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 8)]
    model = nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Tanh(), nn.Linear(8, 2))
    x = torch.randn(4, 2, 4, 4, requires_grad=True)
    found = [
        [p.grad for p in m.parameters()] for m in both(function, model, x, precision=precision)
    ]
    assert_close(*found, atol=TOLERANCE[precision] / 10, rtol=0)


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("make", [Net, lambda: nn.LSTM(2, 2)])
def test_a_copy_or_a_file_made_in_the_call_holds_nothing_of_ours(make, precision):
    @accelerate(precision=precision)
    def keep(model):
        file = io.BytesIO()
        torch.save(model, file)
        return copy.deepcopy(model), file.getvalue()

    model = make()
    twin, saved = keep(model)
    assert b"nano_accel" not in saved
    for other in (twin, torch.load(io.BytesIO(saved), weights_only=False)):
        assert all(vars(m).get(torch_private.CALL_SLOT) is None for m in other.modules())
        assert_close(other.state_dict(), model.state_dict(), check_stride=True)


def test_a_gradient_penalty_is_plain(both):
    def function(model, x):
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        grad.view(len(x), -1).norm(dim=1).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(*both(function, Net(), torch.randn(4, 2, 4, 4, requires_grad=True)))


def test_forward_mode_and_functional_gradients_are_plain(both):
    def function(model, x):
        dual = torch.autograd.forward_ad
        with dual.dual_level():
            tangent = dual.unpack_dual(model(dual.make_dual(x, torch.ones_like(x)))).tangent
        return tangent, torch.func.grad(lambda x: model(x).sum())(x)

    assert_close(*both(function, Net(), torch.randn(4, 2, 4, 4)))
