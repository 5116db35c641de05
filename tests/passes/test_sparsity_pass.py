import copy
import os
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from every_worker import in_workers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import NanoAccelWarning, accelerate, local, no_sync, optim, setup, sparse
from nano_accel.backends.torch_compile import compile_graphs
from nano_accel.system import native_library, torch_private
from nano_accel.system.operating_system import CPP_COMPILER

pytestmark = pytest.mark.filterwarnings("error::nano_accel.NanoAccelWarning")
RIGL = {"algorithm": "rigl", "sparsity": 0.7, "update": {"freq": 2}}
RAMP = {"type": "cubic", "init": 0, "final": 0.8, "steps": 6}
GROUP = [
    RIGL | {"param_filter": "0.weight"},
    {"algorithm": "set", "sparsity": 0.5, "param_filter": "4.weight", "update": {"freq": 3}},
    {"algorithm": "gmp", "schedule": RAMP},
]


def job(kind=torch.optim.AdamW, dtype=torch.float64, width=8):
    torch.manual_seed(0)
    stem = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)
    model = nn.Sequential(*stem, nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 3)).to(dtype)
    data = TensorDataset(torch.randn(24, 2, 4, 4, dtype=dtype), torch.randint(3, (24,)))
    return model, kind(model.parameters(), lr=0.01), DataLoader(data, 6, shuffle=True)


def train(model, optimizer, loader, epochs=1):
    norms = []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            with no_sync():
                F.cross_entropy(model(x[:3]), y[:3]).backward()
            F.cross_entropy(model(x[3:]), y[3:]).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
    return norms


def by_hand(config, epochs, **options):
    model, optimizer, loader = job(**options)
    sparse.configure(config).attach(model, optimizer)
    return outcome(model, optimizer, train(model, optimizer, loader, epochs))


def outcome(model, optimizer, norms):
    return model.state_dict(), optimizer.state_dict()["state"], norms, sparse.attached(model).step


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def assert_sparse(model, sparsity):
    summary = sparse.attached(model).summary()
    assert summary.actual == pytest.approx(sparsity, abs=0.01)
    for masked in sparse.attached(model).masked():
        assert masked.parameter.isfinite().all() and not masked.parameter[~masked.mask].any()


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(("config", "kind"), [(GROUP, torch.optim.AdamW), (RIGL, optim.Lamb)])
def test_calls_and_a_plain_loop_go_on_as_one_run(processes, config, kind):
    model, optimizer, loader = job(kind)
    fast = accelerate(train, sparsity=config, num_processes=processes, disable="tuning")
    norms = fast(model, optimizer, loader) + fast(model, optimizer, loader)
    norms += train(model, optimizer, loader)
    norms += accelerate(train, num_processes=processes)(model, optimizer, loader)
    assert_same(outcome(model, optimizer, norms), by_hand(config, 4, kind=kind))
    assert all(calls.shared for calls in fast.report.models.values())
    sparse.finalize(model)
    assert not torch_private.has_own_step_hooks(optimizer) or kind is optim.Lamb
    assert not any(torch_private.tensor_hooks(model[0].weight))


def test_a_shared_step_gives_one_process_s_masks_and_weights(workers):
    def watched(model, optimizer, loader):
        norms, pooled = [], []
        for _ in range(5):
            with local():  # each worker takes every batch
                batches = list(loader)
            norms += train(model, optimizer, batches)
            pooled.append(type(optimizer.state[model[4].weight]["exp_avg"]) is not torch.Tensor)
        return norms, pooled

    config = [entry | {"update": {"freq": 11}} for entry in (GROUP[0], GROUP[2])]
    model, optimizer, loader = job(width=2**15)
    fast = in_workers(watched, sparsity=config, num_processes=workers)
    norms, pooled = fast(model, optimizer, loader)
    assert_same(outcome(model, optimizer, norms), by_hand(config, 5, width=2**15))
    assert (pooled[1] and pooled[-1]) or not native_library.loaded()


@pytest.mark.parametrize("config", [GROUP, RIGL | {"pattern": "neuron"}], ids=["group", "neuron"])
def test_any_process_count_gives_one_process_s_masks_and_weights(workers, config):
    model, optimizer, loader = job()
    norms = accelerate(train, sparsity=config, num_processes=workers)(model, optimizer, loader, 2)
    assert_same(outcome(model, optimizer, norms), by_hand(config, 2))


@pytest.mark.parametrize("processes", [1, 2])
def test_every_optimizer_trains_and_counts_as_without_the_decorator(processes):
    def run(model, optimizer, loader):
        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        for batch in loader:
            x, y = batch
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()

    def trained(kind, accelerated):
        model, _, loader = job()
        options = {"max_iter": 2} if kind is torch.optim.LBFGS else {}
        optimizer = kind([model[4].weight, model[6].weight], lr=0.01, **options)
        optim.preinitialize(optimizer)
        config = RIGL | {"param_filter": "[46].weight"}
        if accelerated:
            accelerate(run, sparsity=config, num_processes=processes)(model, optimizer, loader)
        else:
            sparse.configure(config).attach(model, optimizer)
            run(model, optimizer, loader)
        assert optim.global_step(optimizer) == 4
        return {kind.__name__: model.state_dict()}

    kinds = [k for k in vars(torch.optim).values() if isinstance(k, type)]
    for kind in [*kinds, optim.Lion, optim.Lamb]:
        if kind not in (torch.optim.Optimizer, torch.optim.SparseAdam):
            assert_same(trained(kind, True), trained(kind, False))


@pytest.mark.skipif(
    not shutil.which(os.environ.get("CXX", CPP_COMPILER)), reason="needs a C++ compiler"
)
def test_neither_new_masks_nor_a_new_rate_compile_again(monkeypatch):
    def annealed(model, optimizer, loader):
        norms, counts = [], []
        for _ in range(3):
            norms += train(model, optimizer, loader)
            optimizer.param_groups[0]["lr"] /= 2
            counts.append(len(graphs))
        return norms, counts

    # Traced for real. Each graph runs as it is, since the C++ compiler is slow.
    graphs = []
    monkeypatch.setattr(torch_private, "inductor", lambda g, *a, **k: graphs.append(g) or g)
    outcomes = []
    for compiles in (False, True):
        model, optimizer, loader = job(optim.Lion)
        compile_graphs.compiled.cache_clear()
        norms, counts = accelerate(annealed, sparsity=RIGL, compile=compiles)(
            model, optimizer, loader
        )
        outcomes.append(outcome(model, optimizer, norms))
    compile_graphs.compiled.cache_clear()
    assert counts[0] == counts[-1] > 0
    assert_same(*outcomes)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("make_model", [False, True])
def test_objects_may_be_made_inside_the_function(processes, make_model):
    def inside(parts):
        model, _, loader = parts or job()
        model = setup(model) if make_model else model
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optimizer, train(model, optimizer, loader)

    parts = None if make_model else (job()[0], None, job()[2])
    results = accelerate(inside, sparsity=RIGL, num_processes=processes)(parts)
    assert_same(outcome(*results), by_hand(RIGL, 1))


@pytest.mark.parametrize("processes", [1, 2])
def test_the_users_algorithm_and_its_hooks_follow_the_call(processes):
    seen, level = [], [0.25]
    algorithm = sparse.GMP(lambda t: level[0], update={"freq": 4})
    algorithm.register_hook(lambda name, target, actual: seen.append(target))

    def raising(*parts):
        level[0] = 0.5
        train(*parts)

    fast = accelerate(raising, sparsity=algorithm, num_processes=processes)
    fast(*(first := job()))
    assert sparse.attached(first[0]) is algorithm
    assert seen == [0.25] * 3 + [0.5] * 3
    fast(*(second := job()))
    assert sparse.attached(second[0]).step == algorithm.step == 4


def test_sparse_steps_are_fused():
    with torch.profiler.profile() as profile:
        accelerate(train, sparsity=RIGL)(*job(), epochs=1)
    assert sum(event.name == "aten::_fused_adamw_" for event in profile.events()) == 3


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "bf16", "channels_last": True},
        {"precision": 16},
        {"precision": 64},
        {"num_processes": 2, "auto_lr": True, "precision": "bf16"},
    ],
)
def test_with_other_flags(flags):
    warnings.filterwarnings("ignore", "This CPU has no native")  # the module's mark beats a test's
    parts = job(dtype=torch.float32)
    accelerate(train, sparsity=RIGL, **flags)(*parts, epochs=2)
    assert_sparse(parts[0], 0.7)


@pytest.mark.parametrize("gives_optimizer", [False, True])
def test_only_the_model_that_is_trained_is_masked(gives_optimizer):
    def distil(teacher, model, optimizer, loader):
        train(model, optimizer or torch.optim.SGD(model.parameters()), loader)

    model, optimizer, loader = job()
    teacher = copy.deepcopy(model)
    accelerate(distil, sparsity=0.5)(teacher, model, optimizer if gives_optimizer else None, loader)
    assert_sparse(model, 0.5)
    assert sparse.attached(teacher) is None and teacher[0].weight.all()


def test_lazy_layers_are_masked_at_the_first_step():
    model, _, loader = job(dtype=torch.float32)
    model[4] = nn.LazyLinear(8)
    accelerate(train, sparsity=0.5)(model, torch.optim.Adam(model.parameters()), loader)
    assert_sparse(model, 0.5)


def test_finalize_inside_the_call_holds_when_passes_are_applied_again():
    @accelerate(sparsity=0.5)
    def run(model, optimizer, loader):
        sparse.finalize(model)
        setup(nn.Linear(1, 1))
        train(model, optimizer, loader)

    run(*(parts := job()))
    assert sparse.attached(parts[0]) is None and not list(parts[0].buffers())


def test_weights_without_a_model_are_warned_of():
    with pytest.warns(NanoAccelWarning, match="found no model"):
        accelerate(lambda: torch.optim.SGD([torch.ones(4, 4)]).step(), sparsity=0.5)()
