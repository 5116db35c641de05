import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel import NanoAccelWarning, accelerate, sparse

pytestmark = pytest.mark.filterwarnings("error::nano_accel.NanoAccelWarning")


def compacted(model, *shape, later=None, sparsity=0.75):
    """Checks the outputs on another input, and that `model` is left alone."""
    torch.manual_seed(0)
    model.double()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1) if "var" in name else tensor.normal_(0.1, 0.5)
    sparse.Static(sparsity, pattern="neuron").attach(model)
    before = copy.deepcopy(model.state_dict())
    small = sparse.compact(model, torch.zeros(1, *shape).double())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert small.training and type(small) is type(model) and sparse.attached(small) is None
    x = torch.randn(3, *(later or shape)).double()
    torch.testing.assert_close(small.eval()(x), model.eval()(x), rtol=1e-9, atol=1e-9)
    return small


def widths(model):
    return [tuple(p.shape[:2]) for p in model.parameters() if p.dim() > 1]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.sampled_from([nn.ReLU, nn.Sigmoid, nn.GELU, nn.Dropout, nn.PReLU, lambda: nn.PReLU(8)]),
    st.sampled_from([nn.Identity, nn.BatchNorm1d, lambda n: nn.BatchNorm1d(n, affine=False)]),
    st.booleans(),
)
def test_linear_chains(activation, norm, bias):
    hidden = [m for n in (5, 8) for m in (nn.Linear(n, 8, bias), norm(8), activation())]
    small = compacted(nn.Sequential(*hidden, nn.Linear(8, 3, bias)), 5)
    assert widths(small) == [(2, 5), (2, 2), (3, 2)]
    assert (small[3].in_features, small[3].out_features) == (2, 2)


@pytest.mark.parametrize(
    ("second", "width"),
    [
        (lambda: nn.Conv2d(8, 3, 3), 2),
        (lambda: nn.Conv2d(8, 3, 3, padding=1, padding_mode="reflect"), 2),
        (lambda: nn.Conv2d(8, 3, 3, padding="same", bias=False), 3),
        (lambda: nn.ConvTranspose2d(8, 3, 3, 2), 3),
    ],
)
def test_a_constant_channel_is_exact_at_the_borders_of_any_image(second, width):
    first = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.MaxPool2d(2)
    small = compacted(nn.Sequential(*first, second()), 2, 8, 8, later=(2, 13, 10))
    assert small[0].out_channels == small[1].num_features == small[4].in_channels == width


def test_instance_norm_upsampling_and_padding_keep_neurons_apart():
    between = nn.InstanceNorm1d(8, affine=True), nn.Upsample(scale_factor=2), nn.ReflectionPad1d(1)
    small = compacted(nn.Sequential(nn.Conv1d(2, 8, 3), *between, nn.Conv1d(8, 3, 3)), 2, 9)
    assert widths(small) == [(2, 2), (3, 2)]


def test_a_model_that_was_trained_under_the_flag_compacts_in_float32():
    @accelerate(sparsity={"algorithm": "gmp", "sparsity": 0.75, "pattern": "neuron"})
    def train(model, optimizer, x):
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    hidden = [m for n in (5, 16, 16) for m in (nn.Linear(n, 16), nn.BatchNorm1d(16), nn.GELU())]
    model, x = nn.Sequential(*hidden, nn.Linear(16, 3)), torch.randn(8, 5)
    train(model, torch.optim.AdamW(model.parameters(), lr=0.1), x)
    small = sparse.compact(model, x[:1])
    assert widths(small) == [(4, 5), (4, 4), (4, 4), (3, 4)]
    torch.testing.assert_close(small.eval()(x), model.eval()(x))


class Net(nn.Module):
    def __init__(self, between, inputs=32):
        super().__init__()
        self.one, self.two = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.out, self.between = nn.Linear(inputs, 2), between

    def forward(self, x):
        return self.out(self.between(self.two(F.relu(self.one(x)))))


@pytest.mark.parametrize(
    ("between", "inputs"),
    [
        (lambda x: x.sigmoid().view(x.size(0), -1), 32),
        (lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), 8),
        (lambda x: (2 * x + 1).mean((2, 3)), 8),
        (lambda x: x.permute(0, 2, 3, 1), 8),
    ],
)
def test_from_convolutions_to_a_linear_layer(between, inputs):
    assert widths(compacted(Net(between, inputs), 1, 2, 2)) == [(2, 1), (2, 2), (2, inputs // 4)]


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: x.view(-1, 32), "forward fails"),
        (lambda x: (x + x.roll(1, 1)).flatten(1), "roll"),
        (lambda x: x.softmax(1).flatten(1), "softmax"),
        (nn.Sequential(nn.Flatten(), nn.LayerNorm(32)), "layer_norm"),
    ],
)
def test_a_layer_that_must_stay_whole_is_named(between, reason):
    with pytest.warns(NanoAccelWarning, match=f"whole:\n  two: .*{reason}"):
        small = compacted(Net(between), 1, 2, 2)
    assert widths(small) == [(2, 1), (8, 2), (2, 32)]


def test_the_inside_of_a_residual_block_shrinks():
    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    block = Block(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    with pytest.warns(NanoAccelWarning, match="0.2: its output goes into add"):
        small = compacted(nn.Sequential(block, nn.Linear(4, 1)), 6, 4)
    assert widths(small) == [(2, 4), (4, 2), (1, 4)]


def test_a_layer_that_is_called_twice_stays_whole():
    twice = nn.Linear(4, 4)
    with pytest.warns(NanoAccelWarning, match="called twice"):
        compacted(nn.Sequential(twice, nn.Tanh(), twice, nn.Linear(4, 1)), 4)


def test_a_model_without_pruned_neurons_is_warned_of():
    with pytest.warns(NanoAccelWarning, match='pattern="neuron"'):
        sparse.compact(nn.Linear(2, 2), {"input": torch.ones(2)})
