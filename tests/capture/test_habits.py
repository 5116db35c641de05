"""Whatever a loop does in or around a planned step, it gets plain's result."""

import copy
import gc
import queue
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nano_accel import accelerate
from nano_accel.system import torch_private, usercode

STEPS = 8


def network():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


def train(model, habit, when):
    """`habit` is a generator, which is given the model's output and then the loss."""
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1, 0.5), []
    for step in range(STEPS):
        x, y = torch.randn(6, 5), torch.randn(6, 3)
        own = (habit if step in when else nothing)(model, x, output := model(x), kept)
        loss = F.mse_loss(output if (changed := next(own)) is None else changed, y)
        if own.send(loss) is None:
            loss.backward()
        next(own, None)
        optimizer.step()
        optimizer.zero_grad()
        kept.append(loss.item())
    return kept, [*model.state_dict().values()], torch.rand(1)


def nothing(model, x, output, kept):
    yield
    yield


def keeps_its_tensors(model, x, output, kept):
    loss = yield
    kept += output, loss, output.detach()[1:], output.detach().numpy()
    yield


def keeps_a_storage(model, x, output, kept):
    kept.append(torch.empty(0).set_(output.detach().untyped_storage()))
    yield
    yield


def shares_the_memory_of_a_result(model, x, output, kept):
    yield
    yield
    kept.append(output.detach().share_memory_().clone())


def reads_values(model, x, output, kept):
    kept += (
        output.argmax(1),
        float(output.detach().sum()),
        output.tolist(),
        bool((output > 0).any()),
    )
    loss = yield
    kept += loss.item(), f"{loss:.2f}"
    yield


def looks_at_the_history(model, x, output, kept):
    kept += output.requires_grad, output.is_leaf, type(output) is Tensor, output.stride()
    loss = yield
    yield
    kept += loss.requires_grad, loss.grad_fn is not None, loss.is_leaf
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def changes_its_tensors_afterwards(model, x, output, kept):
    kept += len(vars(output)), output.shape, output.requires_grad
    loss = yield
    yield
    loss /= 2
    output.note = 1
    output.detach_().t_()


def keeps_a_weak_reference(model, x, output, kept):
    kept.append(any(each() is output for each in vars(model).setdefault("seen", [])))
    model.seen.append(weakref.ref(output))
    yield
    yield


def adds_operations(model, x, output, kept):
    yield output.sin() * 3
    yield


def anneals(model, x, output, kept):
    yield output * (1 + len(kept) / 10)
    yield


def works_in_place(model, x, output, kept):
    output.mul_(2)[:, 0] = 0.5
    yield output.relu_()
    yield


def fills_a_buffer(model, x, output, kept):
    buffer = torch.zeros(6, 3)
    buffer[1:] += output[1:]
    yield buffer
    yield


def fills_a_buffer_that_has_a_view(model, x, output, kept):
    buffer = torch.zeros(6, 3)
    view = buffer[1]
    buffer[1:] = output[1:]
    yield buffer
    kept.append(view.detach())
    yield


def scatters_into_zeros(model, x, output, kept):
    sums = torch.ones_like(output)
    found = sums.index_add_(0, torch.randint(6, (6,)), output)
    kept += found is sums, sums.requires_grad, sums
    yield sums.tanh()
    yield


def scatters_and_then_differs(model, x, output, kept):
    sums = torch.ones_like(output)
    sums += output
    loss = yield sums.tanh()
    loss.backward(retain_graph=len(kept) > 3)
    yield True


def selects_by_a_mask(model, x, output, kept):
    yield output + output[torch.arange(6).roll(len(kept)) > 2].mean()
    yield


def hooks_results(model, x, output, kept):
    def look(grad):
        kept.extend((grad, model[2].bias.grad is None, torch.is_grad_enabled()))

    hidden = model[0](x)
    hidden.register_hook(look)
    hidden.register_hook(lambda grad: grad * 0).remove()
    output.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    output.register_hook(look)
    yield output + model[2](hidden)
    yield


def hooks_what_a_penalty_goes_through(model, x, output, kept):
    output.register_hook(lambda grad: grad * 2)
    (slope,) = torch.autograd.grad(output.sum(), model[0].bias, create_graph=True)
    yield output + slope.square().mean() / 100
    yield


def joins_leaves(model, x, output, kept):
    """The step that begins here is the second of two."""
    yield
    yield
    parts = [each.clone().requires_grad_() for each in x.split([2, 3], 1)]
    points = torch.cat(parts[:: 1 if len(kept) % 4 else -1], -1)
    (slope,) = torch.autograd.grad(model(points).sum(), parts[0], create_graph=True)
    (slope.square().mean() / 10).backward()
    kept += parts[0].grad, parts[1].grad


def goes_on_from_an_earlier_result(model, x, output, kept):
    """The step that begins here is the second of two."""
    yield
    yield
    (scale := model[0].weight.sum(0).tanh()).register_hook(kept.append)
    (model(x * scale) + model[2].bias.exp()).square().mean().backward()


def recurs(model, x, output, kept):
    with torch.random.fork_rng():
        layers = vars(model).setdefault("own", [nn.LSTM(3, 3, 2, dropout=0.2), nn.GRU(3, 3)])
    for layer in layers:
        output, _ = layer(output.view(3, 2, 3))
    loss = yield output.view(6, 3)
    loss.backward(retain_graph=len(kept) > 20)
    kept += [each.grad.clone() for each in layers[0].parameters()][:2]
    yield True


def draws(model, x, output, kept):
    yield F.dropout(output, 0.3) + torch.randn(3) * F.dropout(output.tanh(), 0.5)
    yield


def draws_and_then_differs(model, x, output, kept):
    output = F.dropout(output, 0.3) + torch.randn(3)
    yield output * (len(kept) > 3) + 1
    yield


def hooks_a_result(model, x, output, kept):
    output.register_hook(lambda grad: grad * 2)
    output.retain_grad()
    yield
    yield
    kept.append(output.grad)


def hooks_a_weight(model, x, output, kept):
    first, second = model[0].weight, model[0].bias
    with (
        first.register_hook(lambda grad: grad * 2),
        second.register_post_accumulate_grad_hook(lambda own: kept.append(own.grad.clone())),
    ):
        yield
        yield


def hooks_a_weight_for_good(model, x, output, kept):
    yield
    yield
    model[0].weight.register_hook(lambda grad: grad * 0.9)


def accumulates(model, x, output, kept):
    yield
    yield
    model(x * 2).square().mean().backward()


def goes_back_twice(model, x, output, kept):
    (yield).backward(retain_graph=True)
    yield


def gives_a_seed(model, x, output, kept):
    (yield).backward(torch.tensor(3.0))
    yield True


def goes_back_by_name(model, x, output, kept):
    torch.autograd.backward([(yield)])
    yield True


def skips_backward(model, x, output, kept):
    yield
    yield True


def leaves_a_branch_for_later(model, x, output, kept):
    other = model(x + 1).square().mean()
    yield
    yield
    other.backward()


def reuses_what_saved_nothing(model, x, output, kept):
    shifted = model[2].bias + 1
    yield output + shifted
    yield
    shifted.sum().backward()


def penalises_a_gradient(model, x, output, kept):
    points = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    yield output + slope.square().mean() / 10
    yield
    kept.append(points.grad)


def freezes_for_a_step(model, x, output, kept):
    yield
    yield
    model[0].requires_grad_(not model[0].weight.requires_grad)


def freezes_before_backward(model, x, output, kept):
    yield
    model[0].requires_grad_(False)
    yield
    model[0].requires_grad_(True)


def writes_through_data(model, x, output, kept):
    yield
    model[2].weight.data.mul_(0.5)
    yield


def writes_to_an_alias(model, x, output, kept):
    alias, squashed = output.detach()[1:], output.tanh()
    squashed.data[0] = 0
    alias.zero_()
    yield output * squashed
    yield


def changes_a_saved_result(model, x, output, kept):
    alias = output.detach()
    loss = yield
    alias[0].zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    model.zero_grad()
    yield True


def changes_a_saved_copy(model, x, output, kept):
    alias = (copied := output.t().reshape(6, 3)).detach()
    loss = yield copied
    alias.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    model.zero_grad()
    yield True


def writes_through_numpy(model, x, output, kept):
    yield
    for each in (model[2].weight, x, output):
        each.detach().numpy()[:] *= 0.5
    yield


def writes_through_numpy_and_then_differs(model, x, output, kept):
    """What `softmax` has saved inside the loss is no result, and must not be computed anew."""
    weight = model[2].weight
    term = F.cross_entropy(weight, torch.arange(3))
    yield output + term
    weight.detach().numpy()[:] *= -1
    output.register_hook(lambda grad: grad)
    yield


def fails_a_check_inside_an_operator(model, x, output, kept):
    sign = torch.tensor(-1.0 if len(kept) > 2 else 1.0)
    try:
        output = output @ torch.linalg.cholesky((output.T @ output + torch.eye(3)) * sign)
    except torch.linalg.LinAlgError:
        kept.append(-1)
    yield output
    yield


def replaces_data(model, x, output, kept):
    yield
    model[2].weight.data = model[2].weight.data * 0.5
    yield


def changes_a_saved_tensor(model, x, output, kept):
    loss = yield
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    model.zero_grad()
    yield True


def catches_an_error(model, x, output, kept):
    try:
        output = output + output.gather(1, torch.full((6, 1), len(kept) % 5))
    except RuntimeError:
        kept.append(-1)
    yield output
    yield


def calls_without_gradients(model, x, output, kept):
    with torch.no_grad():
        target = model(x.flip(0)).max(1, True).values
    yield output - target
    yield


def validates_an_encoder(model, x, output, kept):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    with torch.no_grad():
        padding = torch.arange(3) > torch.tensor([[0], [2]])
        kept.append(encoder.eval()(torch.ones(2, 3, 4), src_key_padding_mask=padding))
    yield
    yield


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 3)


class Subclass(Tensor):
    pass


def in_a_thread(x):
    found = []
    (thread := threading.Thread(target=lambda: found.append(x.sin()))).start()
    thread.join()
    return found[0]


def in_a_running_thread(x):
    REQUESTS.put(x)
    return REPLIES.get(timeout=60) * x


REQUESTS, REPLIES = queue.SimpleQueue(), queue.SimpleQueue()


@pytest.fixture(autouse=True, scope="module")
def running_thread():
    def serve():
        while (x := REQUESTS.get()) is not None:
            REPLIES.put(x.sin())

    (thread := threading.Thread(target=serve)).start()
    yield
    REQUESTS.put(None)
    thread.join()


def in_autocast(x):
    with torch.autocast("cpu"):
        return F.linear(x, torch.eye(3)).float()


with torch.random.fork_rng():
    torch.manual_seed(0)
    LAYER = nn.TransformerEncoderLayer(3, 1, 4, layer_norm_eps=0.1, batch_first=True)
ENCODER = nn.TransformerEncoder(LAYER, 1, enable_nested_tensor=False)


def through(function):
    def habit(model, x, output, kept):
        yield function(output)
        yield

    return habit


HABITS = {
    name: each
    for name, each in globals().items()
    if getattr(each, "__code__", None)
    if each.__code__.co_varnames[:4] == ("model", "x", "output", "kept")
} | {
    "custom function": through(Doubling.apply),
    "subclass": through(lambda x: x.as_subclass(Subclass).sin().as_subclass(Tensor)),
    "constructor": through(lambda x: Tensor(x) * x),
    "running thread": through(in_a_running_thread),
    "thread": through(in_a_thread),
    "autocast": through(in_autocast),
    "checkpoint": through(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "vmap": through(torch.func.vmap(torch.sin)),
    "encoder": through(lambda x: ENCODER(x[None])[0]),
    "mask": through(lambda x: x + x[x > x.mean()].mean()),
    "float64": through(lambda x: x.double().sin().float()),
    "a size in a tensor": through(lambda x: x + x.narrow(0, torch.randint(6, ()), 1)),
    "distribution": through(lambda x: torch.distributions.Normal(x, x.exp()).rsample()),
    "categorical": through(
        lambda x: x + torch.distributions.Categorical(logits=x).entropy()[:, None]
    ),
}
PLANNED = """
nothing keeps_its_tensors reads_values looks_at_the_history changes_its_tensors_afterwards
keeps_a_weak_reference adds_operations works_in_place draws accumulates penalises_a_gradient
hooks_a_weight_for_good writes_through_numpy calls_without_gradients distribution categorical
anneals goes_on_from_an_earlier_result
encoder float64 scatters_into_zeros hooks_results joins_leaves selects_by_a_mask
"""


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("when", [range(STEPS), [3], [1, 2, 5, 6]], ids=["always", "once", "often"])
@pytest.mark.parametrize("name", HABITS)
def test_it_gives_plains_result(name, when):
    model, fast, found = network(), accelerate(train), []
    for each in (fast, train):
        torch.manual_seed(1)
        found.append(each(copy.deepcopy(model), HABITS[name], when))
    for ours, plain in zip(found[0][0], found[1][0], strict=True):
        if isinstance(plain, (str, torch.Size)):
            assert ours == plain
        else:
            assert_close(ours, plain, atol=1e-5, rtol=1e-4)
    assert_close(found[0][1:], found[1][1:], atol=1e-5, rtol=1e-4)
    if len(when) == STEPS and name in PLANNED.split():
        assert fast.report.uses["plans"] >= STEPS
    assert not torch_private.function_modes()


def test_running_statistics_are_updated_once_also_where_a_step_differs(both):
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
    assert_close(*both(train, model, adds_operations, [3, 4]), atol=1e-5, rtol=1e-4)


def test_a_result_that_the_call_returns_has_its_history(both):
    def function(model):
        train(model, nothing, [])
        return model(torch.ones(6, 5)), model

    gradients = [
        torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in both(function, network())
    ]
    assert_close(*gradients)


def test_it_keeps_no_model_and_no_batch_alive():
    @accelerate
    def function():
        model, references = network(), []
        for _ in range(4):
            model(x := torch.ones(6, 5)).sum().backward()
            references.append(weakref.ref(x))
        references += map(weakref.ref, (model, model[0].weight, model[0].weight.grad))
        del model, x
        return [each() for each in references]

    gc.disable()
    try:
        assert not any(each is not None for each in function())
    finally:
        gc.enable()
    assert function.report.uses["plans"] == 4


def test_a_function_costs_few_calls_of_ours_and_backward_a_fixed_number():
    def count(action):
        seen = []
        sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
        result = action()
        sys.setprofile(None)
        return result, sum(each.co_filename.startswith(usercode.PACKAGE) for each in seen)

    @accelerate
    def costs(functions):
        def forward():
            y = model(x)
            for _ in range(functions // 2):
                y = (y * x).tanh()
            return y.sum()

        model, x = nn.Linear(4, 4), torch.ones(2, 4)
        for _ in range(6):
            loss, in_forward = count(forward)
            in_backward = count(loss.backward)[1]
        return in_forward, in_backward

    few, many = costs(10), costs(110)
    assert 0 < many[0] - few[0] <= 5 * 100 and many[1] == few[1]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_model_keeps_its_plan(layer):
    @accelerate
    def steps(model):
        for _ in range(STEPS):
            model(torch.randn(5, 4, 16))[0].square().mean().backward()

    steps(layer(16, 16))
    assert steps.report.uses["plans"] == STEPS
