import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from nano_accel import ConfigError, NanoAccelWarning, accelerate, optim, sparse

pytestmark = pytest.mark.filterwarnings("error::nano_accel.NanoAccelWarning")
DENSE_OPTIMIZERS = [
    kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 6, bias=False), nn.Tanh(), nn.Linear(6, 1, bias=False))


def train(model, optimizer, steps=3):
    x = torch.linspace(-9, 9, 40).sin().view(5, 8).to(model[0].weight.dtype)

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def started(config=0.5, kind=torch.optim.AdamW, seed=0):
    model, algorithm = network(seed), sparse.configure(config)
    optimizer = kind(model.parameters(), lr=0.01)
    algorithm.attach(model, optimizer)
    return model, optimizer, algorithm


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [*DENSE_OPTIMIZERS, optim.Lion, optim.Lamb])
@pytest.mark.parametrize("name", ["static", "rigl"])
def test_every_optimizer_keeps_pruned_weights_and_their_state_at_zero(kind, name):
    model, optimizer, _ = started({"algorithm": name, "sparsity": 0.5}, kind)
    first = model[0].weight.clone()
    for _ in range(3):
        train(model, optimizer, 1)
        for layer in model[::2]:
            assert layer.weight.isfinite().all() and not layer.weight[~layer.weight_mask].any()
            assert layer.weight_mask.sum() * 2 == layer.weight.numel()
            for key, state in optimizer.state[layer.weight].items():
                if key in ("step_size", "col_var"):
                    assert key == "col_var" or state.all()
                elif getattr(state, "shape", None) == layer.weight.shape:
                    assert not state[~layer.weight_mask].any(), key
    assert not torch.equal(model[0].weight, first)


@pytest.mark.parametrize(("kind", "key"), [(torch.optim.Adafactor, "col_var"), (None, "exp_avg")])
def test_factored_state_and_state_that_requires_dense_are_left_alone(kind, key):
    model, optimizer, _ = started(kind=kind or torch.optim.Adam)
    train(model, optimizer, 1)
    state = optimizer.state[model[2].weight][key].fill_(1)
    state.requires_dense = kind is None
    train(model, optimizer, 1)
    assert state.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex128])
def test_a_nan_at_a_pruned_place_vanishes_before_clipping(dtype):
    layer = nn.Linear(4, 2, bias=False, dtype=dtype)
    sparse.Static(0.5).attach(layer)
    layer.weight.backward(torch.where(layer.weight_mask, 1, torch.nan).to(dtype))
    assert nn.utils.clip_grad_norm_(layer.parameters(), 9) == 2


def test_sparse_and_differentiable_gradients_are_masked():
    table = nn.Embedding(4, 4, sparse=True)
    sparse.Static(0.5, param_filter="*").attach(table)
    table(torch.arange(4)).sum().backward()
    assert torch.equal(table.weight.grad.to_dense() != 0, table.weight_mask)
    table.zero_grad()
    with pytest.warns(UserWarning, match="create_graph"):
        table.weight.exp().sum().backward(create_graph=True)
    assert table.weight.grad.requires_grad
    assert torch.equal(table.weight.grad != 0, table.weight_mask)


def test_writes_through_data_are_seen():
    model, optimizer, _ = started()
    train(model, optimizer, 1)
    model[0].weight.data += 1
    model[0].weight_mask.data[0] = False
    train(model, optimizer, 1)
    assert torch.equal(model[0].weight != 0, model[0].weight_mask)


def test_channels_last_weights_get_the_masks_of_contiguous_ones():
    def run(layout):
        torch.manual_seed(0)
        conv = nn.Conv2d(4, 4, 3).double().to(memory_format=layout)
        optimizer = torch.optim.Adam(conv.parameters())
        sparse.RigL(0.5).attach(conv, optimizer)
        conv(torch.randn(2, 4, 5, 5).double()).square().sum().backward()
        optimizer.step()
        assert conv.weight.is_contiguous(memory_format=layout)
        return conv.state_dict()

    torch.testing.assert_close(run(torch.channels_last), run(torch.contiguous_format))


def test_tied_weights_share_one_mask():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model.apply(algorithm := sparse.Static(0.5))
    assert model[0].weight_mask is model[1].weight_mask
    assert [row.name for row in algorithm.summary()] == ["0.weight"]


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_sparse_by_itself_and_goes_on_alike(duplicate):
    config = {"algorithm": "set", "sparsity": lambda t: 0.3 + t / 20}
    model, optimizer, _ = started(config, torch.optim.SGD)
    train(model, optimizer)
    clone = duplicate(model)
    assert type(clone) is nn.Sequential and type(clone[0]) is nn.Linear
    clone.zero_grad()
    clone[0].weight.sum().backward()
    assert torch.equal(clone[0].weight.grad != 0, clone[0].weight_mask)
    sparse.attached(clone).attach(other := torch.optim.SGD(clone.parameters(), lr=0.01))
    train(clone, other)
    assert sparse.attached(model).step == 3
    train(model, optimizer)
    assert_same_weights(clone, model)


@pytest.mark.parametrize("before_attaching", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(before_attaching):
    config = {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 2}}
    model, optimizer, algorithm = started(config)
    train(model, optimizer)
    torch.save([each.state_dict() for each in (model, optimizer, algorithm)], file := io.BytesIO())
    train(model, optimizer)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = started(config, seed=1)
    if before_attaching:
        fresh = network(1)
        resumed = fresh, torch.optim.AdamW(fresh.parameters()), sparse.configure(config)
        resumed[2].load_state_dict(states.pop())
        resumed[2].attach(*resumed[:2])
    for each, state in zip(resumed, states, strict=False):
        each.load_state_dict(state)
    train(*resumed[:2])
    assert_same_weights(resumed[0], model)


def test_the_first_stored_format_goes_on_as_it_did_and_others_are_refused():
    """The file was written by release 0.1.0. Never write it again."""
    stored = torch.load(Path(__file__).with_name("version_1.pt"), weights_only=True)
    model, optimizer, algorithm = parts = started(stored["config"], optim.Lion, seed=1)
    for each, state in zip(parts, stored["states"], strict=True):
        each.load_state_dict(state)
    for change, cause in [
        ({"format_version": 2}, "Upgrade"),
        ({"parameters": {}}, "differ in .'0.weight'"),
        ({"random": []}, "group differs"),
        ({"step": "x"}, "step"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            algorithm.load_state_dict(stored["states"][2] | change)
    train(model, optimizer)
    assert algorithm.step == optim.global_step(optimizer) == 6
    torch.testing.assert_close(model.state_dict(), stored["three steps later"])


def test_models_that_the_first_release_pickled_go_on_as_they_did():
    """Every algorithm and pattern, with Lion or Lamb. Never write the file again."""
    stored = torch.load(Path(__file__).with_name("pickled_models.pt"), weights_only=False)
    assert len(stored) == 7
    for model, optimizer, three_steps_later, step in stored:
        with pytest.warns(NanoAccelWarning, match="already attached to this model"):
            sparse.attached(model).attach(model, optimizer)
        train(model, optimizer)
        assert sparse.attached(model).step == step == 6
        torch.testing.assert_close(model.state_dict(), three_steps_later)


def test_masks_repeat_for_a_seed_and_leave_the_global_generator_alone():
    def mask(torch_seed, **options):
        model, state = network(torch_seed), torch.get_rng_state()
        sparse.Static(0.5, **options).attach(model)
        assert torch.equal(torch.get_rng_state(), state)
        return model[0].weight_mask.tolist()

    assert mask(0) == mask(0) != mask(1)
    assert mask(0, seed=3) == mask(1, seed=3) != mask(0, seed=4)


def test_a_mask_that_the_model_brings_is_never_redrawn():
    model = nn.Linear(2, 2)
    model.register_buffer("weight_mask", torch.eye(2, dtype=torch.bool))
    with pytest.warns(NanoAccelWarning, match="are kept"):
        sparse.Static(0.75).attach(model)
    assert (model.weight != 0).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("options", [{}, {"init_method": "topk"}, {"distribution": "global"}])
def test_dense_weights_load_as_if_they_had_been_there_first(options):
    config = {"sparsity": 0.5, "seed": 0, **options}
    model, dense = started(config)[0], network(1).state_dict()
    model.load_state_dict(dense)
    assert_same_weights(model, started(config, seed=1)[0])
    assert dense.keys() == {"0.weight", "2.weight"} and dense["0.weight"].all()


def test_finalize_leaves_the_zeros_and_nothing_else():
    model, optimizer, _ = started()
    train(model, optimizer)
    fresh = network()
    fresh.load_state_dict(sparse.finalize(model).state_dict(), strict=True)
    assert (fresh[0].weight == 0).sum() == 24
    assert b"nano_accel" not in pickle.dumps((model, vars(optimizer)))
    train(model, optimizer)
    assert model[0].weight.all()


def test_attaching_wrongly():
    model, optimizer, algorithm = started()
    with pytest.raises(ConfigError, match="without the model"):
        sparse.Static(0.5).attach(optimizer)
    with pytest.raises(ConfigError, match="one model"):
        algorithm.attach(network())
    with pytest.warns(NanoAccelWarning, match="already attached"):
        algorithm.attach(model, optimizer)
    train(model, optimizer)
    assert algorithm.step == 3
    with pytest.raises(ConfigError, match="lazy"):
        sparse.Static(0.5).attach(nn.LazyLinear(2))


def test_a_second_algorithm_takes_over_the_masks_and_the_optimizer():
    model, optimizer, _ = started()
    before = model[0].weight_mask.clone()
    with pytest.warns(NanoAccelWarning, match="takes its place"):
        sparse.GMP(0.75).attach(model)
    assert torch.equal(model[0].weight_mask, before)
    train(model, optimizer, 1)
    assert (model[0].weight_mask & before).sum() == model[0].weight.count_nonzero() == 12


def test_a_failed_attach_leaves_the_model_as_it_was():
    model = network()
    with pytest.raises(ConfigError, match="2.weight has shape"):
        sparse.Static(0.5, init_method=lambda p, s: torch.zeros(6, 8)).attach(model)
    assert_same_weights(model, network())


def test_a_step_counts_once_under_super_and_with_two_optimizers():
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    model, algorithm = network(), sparse.GMP({"type": "linear", "init": 0, "slope": 0.5})
    optimizers = torch.optim.SGD(model[0].parameters()), Mine(model[2].parameters())
    algorithm.attach(model, *optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert (algorithm.step, [row.actual for row in algorithm.summary()]) == (1, [0.5, 0.5])


def test_a_sparse_model_is_freed():
    model, optimizer, algorithm = started({"algorithm": "rigl", "sparsity": 0.5})
    train(model, optimizer)
    weight = weakref.ref(model[0].weight)
    del model, optimizer, algorithm
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("wrap", [lambda function: function, accelerate], ids=["plain", "ours"])
def test_masking_a_gradient_leaves_alone_what_shares_its_memory(wrap):
    model, _, _ = started()
    other = nn.Parameter(torch.zeros(6, 8))

    @wrap
    def backward(model):
        (torch.ones(1, 8) @ (other.t() + model[0].weight.t())).sum().backward()

    backward(model)
    assert torch.equal(other.grad, torch.ones(6, 8))
    assert torch.equal(model[0].weight.grad, model[0].weight_mask.float())


def test_a_gradient_that_the_loop_keeps_in_a_flat_buffer_is_masked_there():
    model, _, _ = started()
    flat = torch.zeros(48)
    model[0].weight.grad = flat.view(6, 8)
    model[0](torch.ones(8)).sum().backward()
    assert torch.equal(flat.view(6, 8), model[0].weight_mask.float())
