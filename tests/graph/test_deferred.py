"""However a deferred tensor is reached, it has its value and its place in autograd's graph."""

import copy
import ctypes
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Language, Through, gradients, learn, padded
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

from nano_accel import accelerate
from nano_accel.graph.deferred import pending


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2))
    backward = staticmethod(lambda ctx, grad: grad * 2)


class Subclass(torch.Tensor):
    pass


def scripted(x):
    return x.sin() * x


def by_address(x):
    return torch.tensor([*(ctypes.c_float * x.numel()).from_address(x.data_ptr())])


def in_another_thread(x, function=torch.sin):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function, x).result()


def in_a_running_thread(x, function=torch.sin):
    """It gets the tensor through a queue, so nothing tells that it does."""
    REQUESTS.put((function, x))
    return REPLIES.get(timeout=60)


def as_list(x):
    return torch.tensor(x.tolist())


REQUESTS, REPLIES = queue.SimpleQueue(), queue.SimpleQueue()


@pytest.fixture(autouse=True, scope="module")
def running_thread():
    def serve():
        for function, x in iter(REQUESTS.get, None):
            REPLIES.put(function(x))

    (thread := threading.Thread(target=serve)).start()
    yield
    REQUESTS.put(None)
    thread.join()


def assigned_to_data(x):
    buffer = torch.zeros(1)
    buffer.data = x
    return x * buffer.sum()


def overridable(function, x):
    if torch.overrides.has_torch_function((x,)):
        return torch.overrides.handle_torch_function(overridable, (x,), function, x)
    return function()


def under(context):
    def function(x):
        with context():
            y = x.sum()
        return x * y.float().clone()

    return function


BOUND_EARLY = Doubling.apply
WAYS = {
    "data_ptr": by_address,
    "numpy": lambda x: torch.tensor(np.asarray(x.detach())),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
    "imported capsule": lambda x: torch.from_dlpack(to_dlpack(x.detach())),
    "storage": lambda x: torch.tensor(x.untyped_storage().nbytes()),
    "repr": lambda x: torch.tensor(len(repr(x.detach().round()))),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "data": lambda x: x.data * x,
    "parameter": lambda x: nn.Parameter(x) * x,
    "variable": lambda x: torch.autograd.Variable(x) * x,
    "constructor": lambda x: torch.Tensor(x) * x,
    "subclass": lambda x: x.as_subclass(Subclass).sin().as_subclass(torch.Tensor),
    "subclass by name": lambda x: torch.Tensor.as_subclass(x, Subclass).as_subclass(torch.Tensor),
    "subclass's constructor": lambda x: Subclass(x).as_subclass(torch.Tensor) * 2,
    "is a parameter": lambda x: x * (type(nn.Parameter(x)) is nn.Parameter),
    "exact type": lambda x: x * (type(x) is torch.Tensor) * (x.type() == "torch.FloatTensor"),
    "assigned to data": assigned_to_data,
    "closure of a function": lambda x: overridable(lambda: x.sin(), torch.ones(1)),
    "a temporary's list": lambda x: x * (x * 2).sum(0).tolist()[0],
    "assigned in a running thread": lambda x: in_a_running_thread(x, assigned_to_data),
    "running thread": in_a_running_thread,
    "array in a running thread": lambda x: x * in_a_running_thread(x, as_list),
    "custom function": BOUND_EARLY,
    "script": lambda x: getattr(torch.jit, "script", lambda plain: plain)(scripted)(x),
    "compile": lambda x: torch.compile(scripted, backend="eager")(x),
    "vmap": torch.func.vmap(scripted),
    "no parts": lambda x: torch.stack([x, *x[:0].unbind()]),
    "jacobian": lambda x: torch.func.jacrev(lambda y: y * x)(x[0]),
    "checkpoint": lambda x: checkpoint(scripted, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(scripted, x, use_reentrant=True),
    "thread": in_another_thread,
    "custom function in a thread": lambda x: in_another_thread(x, BOUND_EARLY),
    "no_grad": under(torch.no_grad),
    "inference": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "gradient": lambda x: torch.autograd.grad(x.square().sum(), x, create_graph=True)[0],
    "requires_grad": lambda x: x.detach().requires_grad_() * x,
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|torch.jit)")
@pytest.mark.parametrize("name", WAYS)
def test_it_is_computed_when_it_is_reached(as_plain, name):
    def way(x):
        kinds.append((type(x), pending(x) is not None))
        return WAYS[name](x)

    kinds = []
    as_plain(learn, Through(way))
    assert kinds == [(torch.Tensor, False), (torch.Tensor, True)]


def test_its_metadata_needs_no_value_and_its_object_stays():
    def look(x):
        x.note = x.shape, x.size(-1), x.stride(), x.dtype, x.device.type, len(x), x.requires_grad
        kept.extend([x, bool(pending(torch.zeros_like(x).type_as(x))), bool(pending(x))])
        return x

    kept, model = [], Through(look)
    output = accelerate(lambda: model(torch.ones(4, 8)))()
    assert output is kept[0] and kept[1:] == [False, True]
    assert type(output) is torch.Tensor
    assert vars(output) == {"note": ((4, 8), 8, (8, 1), torch.float32, "cpu", 4, True)}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.t().view(-1),
        lambda x: F.linear(x, torch.ones(3, 3)),
        lambda x: F.cross_entropy(x, torch.full((4,), 8)),
        lambda x: x.index_select(0, torch.tensor([4])),
        lambda x: F.conv1d(x[None], torch.ones(2, 4, 9)),
        lambda x: F.dropout(x, 1.5),
        lambda x: torch.cat([x, x[0]]),
    ],
)
def test_an_error_is_pytorchs_and_comes_from_the_users_line(mistake):
    errors, model = [], Through(mistake)
    for function in (learn, accelerate(learn)):
        with pytest.raises((RuntimeError, IndexError, ValueError)) as raised:
            function(model)
        errors.append((raised.type, str(raised.value)))
        assert "<lambda>" in [frame.name for frame in traceback.extract_tb(raised.tb)]
    assert errors[0] == errors[1]


def test_an_input_that_changes_later_in_the_call_is_read_as_it_was(as_plain):
    class Reusing(nn.Linear):
        def forward(self, array):
            x = torch.from_numpy(array)
            first = super().forward(x).relu()
            array += 1
            second = super().forward(x).relu()
            self.weight.data.mul_(2)
            return first + second * super().forward(x)

    as_plain(torch.no_grad()(lambda model, x: model(x)), Reusing(8, 8), np.ones((4, 8), np.float32))


def test_statistics_that_numpy_can_reach_are_updated(as_plain):
    def function(model):
        arrays = [each.numpy() for each in model.buffers()]
        return learn(model, torch.randn(4, 8)), arrays

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
    assert "batch_norm" in as_plain(function, model).operators


@pytest.mark.parametrize("disable", [(), "graph"])
@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.numpy], ids=["data", "numpy"])
@pytest.mark.parametrize("make", [lambda: nn.Conv2d(4, 16, 3), lambda: nn.Linear(8, 16)])
def test_backward_reads_an_input_that_was_overwritten_unseen(as_plain, make, alias, disable):
    def function(model, x):
        other = alias(x)
        loss = model(x).square().mean()
        other *= 2
        loss.backward()
        return gradients(model)

    model = nn.Sequential(make(), nn.ReLU(inplace=True))
    as_plain(function, model, torch.randn(2, 4, 8, 8), channels_last=True, disable=disable)


@pytest.mark.parametrize("learns", [True, False])
def test_an_exported_weight_stays_where_it_is(as_plain, learns):
    def function(model, tokens, labels):
        weight = model.head.weight.requires_grad_(learns)
        export = np.from_dlpack(weight.detach() if learns else weight)
        outputs = model(tokens, labels)
        outputs["loss"].backward()
        weight.data.mul_(2)
        return export.ctypes.data == weight.data_ptr(), export.copy(), outputs

    assert "skipped_rows" in as_plain(function, Language(), *padded()).uses


def test_the_profiler_may_record_shapes(as_plain):
    def function(model, *inputs):
        with torch.profiler.profile(record_shapes=True):
            outputs = model(*inputs)
            outputs["hidden"].retain_grad()
            (outputs["loss"] + outputs["logits"].sum()).backward()
        return outputs, outputs["hidden"].grad, gradients(model)

    assert "graph" in as_plain(function, Language(), *padded()).uses


def test_a_draw_that_nobody_reads_keeps_its_place(as_plain):
    as_plain(learn, Through(lambda x: (F.dropout(x), F.dropout(x) + torch.rand(8))[1]))


def test_statistics_are_updated_though_the_call_fails(as_plain):
    def function(model):
        with pytest.raises(ZeroDivisionError):
            model(torch.randn(4, 8))
        return model.norm.running_mean

    model = Through(None)
    model.norm = nn.BatchNorm1d(8)
    type(model).failing = lambda self, x: (self.norm(x), 1 / 0)
    model.function = model.failing
    assert "batch_norm" in as_plain(function, model).operators


def test_a_run_that_is_interrupted_goes_on_when_its_value_is_read(as_plain, monkeypatch):
    def interrupt_once(self, *tensors):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def function(model):
        model.function = lambda x: kept.append(x) or x
        try:
            model(torch.randn(4, 8))
        except KeyboardInterrupt:
            kept.insert(0, "interrupted")
        kept[-1].sum().backward()
        return kept[-1], gradients(model)

    kept, monkeypatch = [], pytest.MonkeyPatch()
    monkeypatch.setattr("nano_accel.graph.run.Run.track", interrupt_once)
    as_plain(function, Through(None))
    assert kept[0] == "interrupted"


@pytest.mark.linux
def test_nothing_is_deferred_beside_an_extension_that_takes_tensors(tmp_path):
    (tmp_path / "own.c").write_text(
        "extern void *THPVariableClass; void *f(void) { return THPVariableClass; }"
    )
    folder = f"{torch.__path__[0]}/lib"
    command = ["cc", "-shared", "-fPIC", "own.c", "-o", "own.so", f"-L{folder}", "-ltorch_python"]
    subprocess.run(command, cwd=tmp_path, check=True)
    script = """
import ctypes, torch, nano_accel
fast = nano_accel.accelerate(lambda: torch.nn.Linear(256, 64)(torch.ones(256, 256)))
fast()
assert "graph" in fast.report.applied
ctypes.CDLL("./own.so")
fast()
assert "own.so can read a tensor" in fast.report.skipped["graph"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_custom_function_may_get_its_context_during_the_call(as_plain):
    def late(x):
        class Late(torch.autograd.Function):
            forward = staticmethod(lambda x: x * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])

        Late.setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
        return Late.apply(x)

    as_plain(learn, Through(late))
