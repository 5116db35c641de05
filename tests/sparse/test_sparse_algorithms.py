import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel import ConfigError, sparse


def bits(mask):
    return "/".join("".join(str(int(bit)) for bit in row) for row in mask)


def attach(algorithm, inputs=4, outputs=4, weight=None):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, bias=False)
    if weight is not None:
        layer.weight.data = torch.tensor(weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    algorithm.attach(layer, optimizer)
    return layer, optimizer


def step(layer, optimizer):
    optimizer.zero_grad()
    (layer.weight * torch.randn_like(layer.weight)).sum().backward()
    optimizer.step()


def kept_by_step(algorithm, steps, *shape):
    layer, optimizer = attach(algorithm, *shape)
    counts = []
    for _ in range(steps):
        counts.append(int(layer.weight_mask.sum()))
        step(layer, optimizer)
    return counts


def test_gmp_follows_its_schedule_at_the_update_steps():
    gmp = sparse.GMP(schedule={"type": "linear", "init": 0, "slope": 0.125}, update={"freq": 2})
    assert kept_by_step(gmp, 7) == [16, 16, 12, 12, 8, 8, 4]


@pytest.mark.parametrize("kind", [sparse.RigL, sparse.SET])
def test_a_late_start_is_dense_and_drops_to_the_target(kind):
    late = kind(sparsity=0.75, drop_fraction=0.3, update={"freq": 1, "start": 2})
    assert kept_by_step(late, 6) == [16, 16, 11, 7, 4, 4]


def test_the_drop_fraction_follows_its_schedule():
    fraction = {"type": "cycling", "values": [0.0, 0.9, 0.0, 0.5]}
    rigl = sparse.RigL(0.99, drop_fraction=fraction, update={"start": 1})
    assert kept_by_step(rigl, 4, 10, 10) == [100, 10, 10, 5]


WEIGHT = [[0.9, -0.1, 0.05, 0.02], [-0.7, 0.03, 0.2, 0.01]]


def by_backward(layer, gradient):
    (layer.weight * gradient).sum().backward()


def by_assignment(layer, gradient):
    layer.weight.grad = gradient.clone()


def in_parts_then_clipped(layer, gradient):
    by_backward(layer, torch.tensor([[0, 0, 0, 99.0], [0, 0, 0, 0]]) + 1)
    layer.zero_grad(set_to_none=False)
    other = torch.tensor([[0, 0, 0, 5.0], [1, 0, 0, 0]])
    by_backward(layer, gradient * 1024 + other)
    by_backward(layer, -other)
    layer.weight.grad /= 1024


@pytest.mark.parametrize("give", [by_backward, by_assignment, in_parts_then_clipped])
@pytest.mark.parametrize(
    ("second", "mask", "weight", "momentum"),
    [(0.3, "1010/1100", 0, 0), (0.9, "1110/1000", -0.19, 0.9)],
)
def test_rigl_grows_where_the_dense_gradient_is_largest(give, second, mask, weight, momentum):
    rigl = sparse.RigL(0.5, drop_fraction=0.5, init_method="topk")
    layer, optimizer = attach(rigl, 4, 2, WEIGHT)
    assert bits(layer.weight_mask) == "1100/1010"
    give(layer, torch.tensor([[0.1, second, -0.8, 0.2], [0.1, 0.5, 0.05, -0.4]]))
    optimizer.step()
    assert bits(layer.weight_mask) == mask
    assert layer.weight.flatten().tolist() == pytest.approx([0.89, weight, 0, 0, -0.71, 0, 0, 0])
    state = optimizer.state[layer.weight]["momentum_buffer"]
    assert state.flatten().tolist() == pytest.approx([0.1, momentum, 0, 0, 0.1, 0, 0, 0])


def test_rigl_changes_nothing_without_a_gradient():
    layer, optimizer = attach(sparse.RigL(0.5))
    before = layer.weight_mask.clone()
    optimizer.step()
    assert torch.equal(layer.weight_mask, before)


@pytest.mark.parametrize(("key", "dim"), [("balance_out_groups", 0), ("balance_in_groups", 1)])
def test_rigl_spreads_the_kept_weights_over_groups(key, dim):
    layer, optimizer = attach(sparse.RigL(0.75, **{key: 4}), 16, 8)
    for _ in range(3):
        assert [int(part.sum()) for part in layer.weight_mask.chunk(4, dim)] == [8] * 4
        step(layer, optimizer)
    with pytest.raises(ConfigError, match="don't divide"):
        attach(sparse.RigL(0.75, **{key: 3}))


@pytest.mark.parametrize(
    ("sparsity", "rows"),
    [
        (0.5, "01010101/10101010/01010101/10101010"),
        (0.75, "00010001/10001000/01000100/00100010"),
    ],
)
def test_the_checkerboard(sparsity, rows):
    layer, _ = attach(sparse.Static(sparsity, init_method="checkerboard"), 8, 4)
    assert bits(layer.weight_mask) == rows


@pytest.mark.parametrize("method", ["random", "topk", "checkerboard"])
@pytest.mark.parametrize(("size", "sparsity", "kept"), [(10, 0.8, 2), (100, 0.99, 1)])
def test_counts_are_exact(method, size, sparsity, kept):
    assert kept_by_step(sparse.Static(sparsity, init_method=method), 2, size, 1) == [kept] * 2


def test_masks_from_zeros_and_from_a_function():
    layer, _ = attach(sparse.Static(init_method="from_zeros"), 2, 2, [[0.0, 1], [2, 3]])
    assert bits(layer.weight_mask) == "01/11"
    layer, _ = attach(sparse.Static(0.1, init_method=lambda p, s: p > s), 4, 2, WEIGHT)
    assert bits(layer.weight_mask) == "1000/0010"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["gmp", "set", "rigl"]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.floats(0, 0.99),
)
def test_any_shape_and_sparsity_keeps_its_count(name, inputs, outputs, sparsity):
    algorithm = sparse.configure({"algorithm": name, "sparsity": sparsity})
    size = inputs * outputs
    assert kept_by_step(algorithm, 3, inputs, outputs) == [size - round(sparsity * size)] * 3


@pytest.mark.parametrize("name", ["static", "gmp", "set", "rigl"])
def test_two_of_four(name):
    layer, optimizer = attach(sparse.configure({"algorithm": name, "pattern": "2:4"}), 8, 3)
    for _ in range(3):
        assert layer.weight_mask.view(-1, 4).sum(1).tolist() == [2] * 6
        step(layer, optimizer)


def test_gmp_reaches_two_of_four_gradually():
    ramp = {"type": "linear", "init": 0, "slope": 0.25}
    assert kept_by_step(sparse.GMP(ramp, pattern="2:4"), 4) == [16, 12, 8, 8]


def test_erk_keeps_in_proportion_to_the_dimensions_and_fills_small_layers():
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 50), nn.Linear(2, 2))
    sparse.Static(1 - 704 / 15004, distribution="erk").attach(model)
    assert [int(layer.weight_mask.sum()) for layer in model] == [400, 300, 4]


@pytest.mark.parametrize("kind", [sparse.Static, sparse.GMP])
def test_global_has_one_threshold(kind):
    model = nn.Sequential(nn.Linear(50, 4), nn.Linear(4, 25))
    weights = torch.cat([layer.weight.detach().abs().flatten() for layer in model])
    algorithm = kind(0.8, distribution="global")
    algorithm.attach(model)
    algorithm.update(None)
    masks = torch.cat([layer.weight_mask.flatten() for layer in model])
    assert torch.equal(masks, weights >= weights.topk(60).values[-1])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.body = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(3, 8)

    def forward(self, x):
        self.hidden = self.body(x).relu()
        return self.left(self.hidden), self.right(self.hidden).softmax(1)


@pytest.mark.parametrize("name", ["static", "gmp", "set", "rigl"])
def test_neurons_go_with_their_biases_and_output_layers_stay(name):
    model = TwoHeads()
    optimizer = torch.optim.AdamW(model.parameters())
    sparse.configure({"algorithm": name, "sparsity": 0.75, "pattern": "neuron"}).attach(
        model, optimizer
    )
    assert not hasattr(model, "hidden")
    for _ in range(2):
        model(torch.randn(5, 3))[0].sum().backward()
        optimizer.step()
    assert [name for name, _ in model.named_buffers()] == ["body.weight_mask", "body.bias_mask"]
    assert torch.equal(model.body.weight_mask, model.body.bias_mask[:, None].expand(8, 3))
    assert model.body.bias_mask.sum() == 2
    assert not model.body.bias[~model.body.bias_mask].any()


def test_with_no_update_steps_the_user_updates():
    rigl = sparse.RigL(0.5, drop_fraction=0.75, update={"steps": []})
    layer, optimizer = attach(rigl, 4, 2, WEIGHT)
    by_backward(layer, torch.tensor([[0, 0, 0, 0.2], [0, 0.1, 0, 0]]))
    optimizer.step()
    assert layer.weight_mask.all()
    rigl.update(optimizer)
    assert bits(layer.weight_mask) == "1001/1100"
    assert torch.equal(layer.weight != 0, layer.weight_mask)


def test_a_users_own_algorithm_needs_only_update():
    class Positive(sparse.SparsityAlgorithm):
        def update(self, optimizer):
            for each in self.masked(optimizer):
                each.mask = each.parameter > 0

    layer, optimizer = attach(Positive(0.0, update={"steps": [2]}), 4, 2, WEIGHT)
    optimizer.step()
    assert layer.weight_mask.all()
    optimizer.step()
    assert bits(layer.weight_mask) == bits(layer.weight != 0) == "1011/0111"


def test_hooks_and_the_summary_give_target_and_actual():
    rigl, seen = sparse.RigL(0.75, update={"freq": 2, "start": 2}), []
    rigl.register_hook(lambda *report: seen.append(report))
    kept_by_step(rigl, 3)
    assert seen == [("weight", 0, 0), ("weight", 0.75, 5 / 16)]
    assert str(rigl.summary()).splitlines() == [
        "parameter  shape   target   actual",
        "weight       4x4   75.00%   31.25%",
        "all                75.00%   31.25%",
    ]
