import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nano_accel import accelerate
from nano_accel.hooks import Hooks
from nano_accel.hooks.calls import WeakTensorSet
from nano_accel.hooks.chain import Order

X = torch.ones(2, 2)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))


def recording(seen):
    def wrapper(proceed, callee, args, kwargs):
        seen.append(callee)
        return proceed(callee, args, kwargs)

    return wrapper


def watching(calls, functions=None):
    hooks = Hooks()

    def intercept(proceed, module, args, kwargs):
        with hooks.calls.functions.adding(Order.KERNELS, recording(functions)):
            return proceed(module, args, kwargs)

    hooks.calls.models.add(Order.CAST, recording(calls))
    if functions is not None:
        hooks.calls.models.add(Order.KERNELS, intercept)
    return hooks


def test_only_outermost_calls_of_modules_with_parameters_are_seen(model):
    seen = []
    with watching(seen).installed():
        model(X)
        model[1](model[0](X))
    model(X)
    assert seen == [model, model[0]]


def test_a_call_after_an_exception_is_outermost_again(model):
    seen = []
    with watching(seen).installed():
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        model(input=X)
    assert seen == [model, model]


def test_functions_are_seen_only_inside_a_call(model):
    functions = []
    with watching([], functions).installed():
        model(X).sum()
    assert functions == [F.linear, F.relu, F.linear]


def test_another_threads_call_is_left_alone(model):
    seen, outputs = [], []
    with watching(seen).installed():
        thread = threading.Thread(target=lambda: outputs.append(model(X)))
        thread.start()
        thread.join()
    assert seen == []
    assert_close(outputs, [model(X)])


@pytest.mark.parametrize("reentrant", [True, False])
def test_layers_that_backward_runs_again_are_not_calls(model, reentrant):
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    seen, outer = [], Saving(model)
    with watching(seen).installed():
        outer(X.clone().requires_grad_()).sum().backward()
    assert seen == [outer]


def test_a_module_compiled_in_place_keeps_its_compiled_call(model):
    model[0].compile(backend="eager")
    before = dict(vars(model[0]))
    with watching([], []).installed():
        output = model(X)
    assert vars(model[0]) == before
    assert_close(output, model(X))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoders_inference_path_is_kept_while_functions_are_intercepted():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 2, 4), torch.tensor([[False, False], [False, True]])
    with torch.no_grad():
        with watching([], []).installed():
            output = encoder(x, src_key_padding_mask=padding)
        assert_close(output, encoder(x, src_key_padding_mask=padding))


def test_marks_go_by_identity_and_keep_nothing_alive():
    marks, tensor = WeakTensorSet(), torch.ones(1)
    marks.add(tensor)
    assert tensor in marks
    assert tensor.detach() not in marks
    del tensor
    assert list(marks) == []


def test_hooks_that_come_late_run_in_calls_that_gain_nothing():
    def act(model):
        seen = []
        for _ in range(3):
            model(torch.ones(1, 2))
        for register in (
            model.register_forward_pre_hook,
            model[0].register_forward_hook,
            nn.modules.module.register_module_forward_hook,
        ):
            with register(lambda module, *_: seen.append(type(module))):
                model(torch.ones(1, 2))
        return seen

    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    assert accelerate(act)(model) == act(model)
