import copy
import pickle
from operator import attrgetter

import every_worker
import oracle
import pytest
import torch
from torch import nn

from nano_accel import ConfigError, NanoAccelWarning, accelerate
from nano_accel.backends.torch_compile import compile_graphs
from nano_accel.system import torch_private

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def uncompiled(monkeypatch):
    """Traces for real, and runs each graph as it is: the C++ compiler takes most of the time."""
    graphs = []
    monkeypatch.setattr(torch_private, "inductor", lambda g, *a, **k: graphs.append(g) or g)
    compile_graphs.compiled.cache_clear()
    yield graphs
    compile_graphs.compiled.cache_clear()


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def training(build, steps=3):
    def train(model, optimizer, batches):
        losses = []
        for x in batches:
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, pickle.loads(pickle.dumps(model.state_dict())), copy.deepcopy(model)

    def make():
        model = build()
        return train, model, torch.optim.SGD(model.parameters(), 0.1), torch.randn(steps, 6, 4)

    return make


def compiled(make, workers=1, **flags):
    return oracle.check(make, workers, compile=True, **flags).applied["compile"]


def test_one_process_compiles_the_whole_model_with_plains_dropout(monkeypatch):
    monkeypatch.setattr(f"torch.{torch_private.DISTRIBUTION_CHECKS}", True)
    make = training(lambda: nn.Sequential(block(), nn.Dropout(0.5)))
    assert compiled(make) == "compiled Sequential"
    assert attrgetter(torch_private.DISTRIBUTION_CHECKS)(torch)

    def twice(model, x):
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, [*model.parameters()], create_graph=True)

    with oracle.seeded(), pytest.raises(ConfigError, match="no second derivative"):
        accelerate(twice, compile=True)(make()[1], torch.randn(6, 4))


class Switching(nn.Module):
    """Mixes its samples from its sixth call on, which is between two checks."""

    def __init__(self):
        super().__init__()
        self.body, self.mixes = block(), False

    def forward(self, x):
        return self.body(x) - x.cumsum(0) if self.mixes else self.body(x)


def test_whole_batches_compile_only_what_needs_no_other_worker():
    def build():
        norm = nn.BatchNorm1d(4, track_running_stats=False)  # the workers have the same batch
        return nn.Sequential(block(), nn.Sequential(nn.Linear(4, 4, bias=False), norm))

    text = every_worker.check(training(build, 6), compile=True).applied["compile"]
    assert text.startswith("compiled Sequential.0;")
    assert "Sequential.1, Sequential: the workers exchange values inside it" in text


def test_each_worker_compiles_its_share_also_of_a_model_that_begins_to_mix_samples():
    def make():
        train, model, optimizer, batches = training(Switching, 7)()

        def switching(model, optimizer, batches):
            train(model, optimizer, batches[:5])
            model.mixes = True
            return train(model, optimizer, batches[5:])

        return switching, model, optimizer, batches

    assert compiled(make, 2).startswith("compiled each worker's share")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.calls = block(), block(), 0

    def forward(self, x):
        self.calls += 1
        x = self.first(x)
        return self.second(x if x.sum() > 0 else -x)


def test_what_cannot_be_traced_warns_once_and_its_equal_parts_share_a_graph(uncompiled):
    with pytest.warns(NanoAccelWarning, match="torch.compile failed on Branching") as caught:
        text = compiled(training(Branching), shared=False)
    assert len(caught) == 1
    assert text.startswith("compiled Branching.first, Branching.second; not Branching")


def test_later_calls_and_copies_compile_nothing_new(uncompiled):
    for _ in range(2):
        assert compiled(training(block)) == "compiled Sequential"
    assert len(uncompiled) == 1


@pytest.mark.parametrize("precision", [32, 64, "bf16"])
@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_every_precision_compiles(uncompiled, precision):
    dtype = torch.float64 if precision == 64 else torch.float32
    flags = {"precision": precision, "dtype": dtype, "tolerance": 0.02, "shared": False}
    assert compiled(training(block), **flags) == "compiled Sequential"


def test_a_hook_that_is_added_later_is_called(uncompiled):
    def run(model, x):
        seen = []
        model(x)
        with model[0].register_forward_hook(lambda *call: seen.append(call[2])):
            model(x)
        return seen

    text = compiled(lambda: (run, block(), torch.randn(6, 4)))
    assert text == "compiled Sequential; not Sequential: it has hooks"


def test_a_gradient_penalty_runs_uncompiled():
    def run(model, x):
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        grad.norm().backward()

    assert compiled(lambda: (run, block(), torch.randn(6, 4))).startswith("compiled nothing")


def test_a_graph_that_draws_otherwise_is_not_used(uncompiled, monkeypatch):
    def inductor(graph, inputs, **options):
        return lambda *inputs: (torch.rand(int("dropout" in graph.code)), graph(*inputs))[1]

    monkeypatch.setattr(torch_private, "inductor", inductor)
    text = compiled(training(lambda: nn.Sequential(block(), nn.Dropout(0.5))))
    assert "not Sequential: compiled, it would draw other random numbers" in text


def test_a_wrong_input_gets_its_own_error_and_no_warning(uncompiled, recwarn):
    with pytest.raises(RuntimeError, match="^(addmm: )?mat1 and mat2 shapes"):
        accelerate(lambda model: model(torch.ones(2, 5)), compile=True)(block())
    assert not [w for w in recwarn if w.category is NanoAccelWarning]


def test_a_failing_compiler_warns_once_and_is_not_tried_again(uncompiled, monkeypatch):
    monkeypatch.setattr(torch_private, "inductor", lambda *a, **k: uncompiled.append(1) or 1 / 0)
    with pytest.warns(NanoAccelWarning, match="ZeroDivisionError") as caught:
        text = compiled(training(lambda: nn.Sequential(block(), block())), shared=False)
    assert (len(caught), len(uncompiled)) == (1, 1)
    assert text.startswith("compiled nothing")


def test_without_a_compiler_it_warns_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(NanoAccelWarning, match="no-such-compiler") as caught:
        report = oracle.check(training(block), 1, shared=False, compile=True)
    assert len(caught) == 1
    assert report.skipped["compile"] == "there is no C++ compiler"
