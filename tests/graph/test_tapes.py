"""A section that runs by its tapes gives the bits of its steps, and does all that plain does."""

import contextlib
import copy
import gc
import math
import signal
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from models import Language, gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.graph import run, sections
from nano_accel.graph.replay import Replay
from nano_accel.graph.taping import Taping
from nano_accel.runtime.operations import Count
from nano_accel.system import native_library
from nano_accel.system.patching import collector_paused, patched

# The third run traces forward, the fourth backward, and the next is by both tapes.
WARM = 4


@pytest.fixture(autouse=True)
def tapes_come_soon(monkeypatch):
    monkeypatch.setattr(run, "_WAIT", 1)
    monkeypatch.setattr(sections, "_FEWEST_NODES", 2)
    monkeypatch.setattr(sections, "_FEWEST_BYTES", 20_000)
    monkeypatch.setattr("nano_accel.capture.loop._FIRST_WAIT", 1000)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(64, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 16, size, padding="same"), nn.BatchNorm2d(16), nn.ReLU())
            for size in (1, 3, 3, 3)
        )

    def forward(self, x):
        x, features = self.first(x), []
        for block in self.blocks:
            features.append(x := x + block(x))
        return self.head(F.max_pool2d(torch.cat(features, 1), 2).mean((2, 3)))

    def batch(self):
        return (torch.randn(4, 3, 8, 8, requires_grad=True),)

    def loss(self, output):
        return output.square().sum()


class Text(Language):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for _ in range(3):
            x = x + self.down(F.gelu(self.up(self.norm(x))))
        return super().forward(tokens, labels, x)

    def batch(self):
        lengths = torch.randint(2, 9, (3, 1))
        tokens = torch.randint(1, 30, (3, 10)) * (torch.arange(10) < lengths)
        return tokens, tokens.masked_fill(tokens == 0, -100)

    def loss(self, output):
        return output["loss"]


def loss_of(model):
    return model.loss(model(*model.batch()))


def weights(model):
    return [each for each in model.parameters() if each.dim() > 1][1:]


def usual(model):
    loss_of(model).backward()


def twice(model):
    (loss := loss_of(model)).backward(retain_graph=True)
    loss.backward()


def once_too_often(model):
    (loss := loss_of(model)).backward()
    loss.backward()


def two_calls(model):
    (loss_of(model) + loss_of(model)).backward()


def some_weights(model):
    loss = loss_of(model)
    found = torch.autograd.grad(loss, weights(model)[1], retain_graph=True)
    loss.backward(inputs=weights(model)[:1])
    return found


def every_weight(model):
    return torch.autograd.grad(loss_of(model), [*model.parameters()])


def to_the_second_order(model):
    slopes = torch.autograd.grad(loss_of(model), weights(model), create_graph=True)
    sum(each.square().mean() for each in slopes).backward()


def batched(model):
    options = {"grad_outputs": torch.arange(2.0), "is_grads_batched": True}
    return torch.autograd.grad(loss_of(model), weights(model), **options)


def meanwhile(change):
    def use(model):
        loss = loss_of(model)
        with torch.no_grad():
            for each in model.parameters():
                change(each)
        loss.backward()

    return use


def changed_biases(model):
    """Plain does not save those of products."""
    loss = loss_of(model)
    with torch.no_grad():
        for each in model.modules():
            if isinstance(each, nn.Linear | nn.Conv2d):
                each.bias.add_(1)
    loss.backward()


def changed_input(model):
    loss = model.loss(model(*(batch := model.batch())))
    batch[0].data.copy_(batch[0].detach().flip(1))
    loss.backward()


def counted(model):
    loss = loss_of(model)
    with FlopCounterMode(display=False) as mode:
        loss.backward()
    return mode.get_total_flops() > 0


def under_autocast(model):
    loss = loss_of(model)
    with torch.autocast("cpu", enabled=False):
        loss.backward()


def in_another_thread(model):
    (thread := threading.Thread(target=loss_of(model).backward)).start()
    thread.join()


def hooked(model):
    seen = []
    for place, each in enumerate(weights(model)):
        each.register_hook(lambda grad, place=place: seen.append(place))
    usual(model)
    return seen


def with_a_nan_in_backward(model):
    (loss_of(model) * math.nan).backward()
    return [bool(each.isnan().any()) for each in gradients(model)], model.zero_grad()


def with_a_nan_in_forward(model):
    weights(model)[2].data.view(-1)[0] = math.inf
    found = loss_of(model).isnan(), [each.isfinite().all() for each in model.buffers()]
    return found, [x.zero_() for x in model.buffers() if x.is_floating_point()], model.zero_grad()


def with_a_late_read(model):
    output = model(*model.batch())
    logits = output["logits"] if isinstance(output, dict) else output
    (model.loss(output) + logits.square().mean()).backward()


def without_gradients(context):
    def use(model):
        with context():
            return [loss_of(model.eval()).clone() for _ in range(WARM)]

    return use


USES = {
    **{
        each.__name__: each
        for each in (
            *(usual, twice, once_too_often, two_calls, some_weights, every_weight, batched),
            *(to_the_second_order, changed_biases, changed_input, counted, under_autocast),
            *(in_another_thread, hooked, with_a_nan_in_backward, with_a_nan_in_forward),
            with_a_late_read,
        )
    },
    "a change in place": meanwhile(lambda x: x.mul_(2)),
    "a write past autograd": meanwhile(lambda x: x.data.mul_(2)),
    "new data": meanwhile(lambda x: setattr(x, "data", x * 2)),
    "no_grad": without_gradients(torch.no_grad),
    "inference_mode": without_gradients(torch.inference_mode),
}


def after_some_steps(use, steps):
    def function(model):
        for _ in range(steps):
            usual(model)
        model.zero_grad()
        try:
            found = use(model)
        except RuntimeError as error:
            return str(error)[:40].encode()
        return found, gradients(model), [*model.buffers()]

    return function


def outcome(function, model):
    torch.manual_seed(1)
    return function(copy.deepcopy(model)), torch.rand(1)


@pytest.mark.parametrize("steps", [WARM - 2, WARM + 1])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [Images, Text])
def test_every_use_is_plains_with_the_bits_of_the_steps(make, use, steps):
    torch.manual_seed(0)
    function, model = after_some_steps(USES[use], steps), make()
    found = outcome(fast := accelerate(function), model)
    assert not fast.report.failed and (fast.report.uses.get("tapes") or steps < WARM)
    assert_close(found, outcome(function, model), atol=2e-4, rtol=1e-3, equal_nan=True)
    by_steps = outcome(accelerate(function, disable="plans"), model)
    rounding = 1e-4 * (use == "to_the_second_order")
    assert_close(found, by_steps, atol=rounding, rtol=rounding, equal_nan=True)


@pytest.mark.parametrize("precision", [None, "auto", "bf16", "int16"])
@pytest.mark.parametrize("make", [Images, Text])
def test_a_usual_step_is_a_few_native_calls(make, precision, monkeypatch):
    def train(model):
        for _ in range(WARM + 1):
            usual(model)
        monkeypatch.setattr(Replay, "_unfolded", None)
        seen = []
        with native_library.intercepted(lambda call, *given: seen.append(given[0]) or call(*given)):
            usual(model)
        return len(seen), gradients(model)

    monkeypatch.setattr(sections, "_FEWEST_BYTES", 1 << 20)
    monkeypatch.setattr(sections, "_FEWEST_NODES", 100)
    model, fast = make(), accelerate(train, precision=precision)
    by_steps = accelerate(train, precision=precision, disable="plans")
    (calls, found), (most, expected) = (outcome(each, model)[0] for each in (fast, by_steps))
    assert calls < 0.6 * most
    assert_close(found, expected, atol=0, rtol=0)
    assert fast.report.operators == by_steps.report.operators


@pytest.mark.parametrize("precision", [None, "auto"])
@pytest.mark.parametrize("make", [Images, Text])
def test_a_call_may_be_only_the_forward_pass(make, precision):
    def train(function):
        torch.manual_seed(0)
        model = make()
        for _ in range(WARM + 2):
            function(model).backward()
        return gradients(model)

    found = train(fast := accelerate(loss_of, precision=precision))
    assert fast.report.uses["tapes"]
    assert_close(found, train(accelerate(loss_of, precision=precision, disable="plans")))


def test_a_tape_is_not_used_once_another_kernel_is_chosen():
    def train(model):
        for _ in range(WARM + 1):
            usual(model)

    accelerate(train)(model := Images())
    (fast := accelerate(usual))(model)
    before = fast.report.uses["tapes"]
    with patched(Tuner, "choose", lambda _, key, names, measure: names[0]):
        fast(model)
    assert fast.report.uses.get("tapes", 0) < before / 2


@pytest.mark.parametrize("differ", [False, True])
def test_layers_share_tapes_only_if_they_are_alike(as_plain, monkeypatch, differ):
    class Stack(nn.ModuleList):
        def forward(self, x):
            for place, layer in enumerate(self):
                x = x + layer(x) * (0.5 + 0.1 * place * differ)
            return x.sum()

    def train(model):
        for _ in range(WARM):
            model(torch.randn(8, 16)).backward()
        return gradients(model)

    def layer():
        return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    traced, trace = [], Taping.trace
    monkeypatch.setattr(Taping, "trace", lambda *given: traced.append(trace(*given)))
    assert as_plain(train, Stack(layer() for _ in range(8))).uses["tapes"] > 8
    assert len(traced) == (8 if differ else 3)  # the first and the last have other neighbours


def test_two_heads_go_back_one_after_the_other(as_plain):
    class Two(nn.ModuleList):
        def forward(self, x):
            return [each(x) for each in self]

    def train(model):
        for _ in range(WARM + 1):
            for each in model(torch.randn(8, 16)):
                each.sum().backward()
        return gradients(model)

    def head():
        return nn.Sequential(*(f for _ in "ab" for f in (nn.Linear(16, 16), nn.GELU())))

    assert as_plain(train, Two([head(), head()])).uses["tapes"]


def test_a_backward_pass_frees_what_was_kept_and_no_tape_holds_a_model():
    def train(model):
        for _ in range(WARM):
            usual(model)
        with collector_paused():
            loss = loss_of(model)
            replays = [each for each in gc.get_objects() if type(each) is Replay and each.memory]
            loss.backward()
            kept, references = [each.memory for each in replays], [*map(weakref.ref, replays)]
            del loss, replays
            return kept, [each() for each in references]

    gc.collect()
    kept, alive = accelerate(train)(model := Images())
    assert len(kept) > 1 and not any(kept) and not any(alive)
    references = [weakref.ref(each) for each in (model, *model.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in references)


def test_an_interrupt_updates_no_statistics_twice(monkeypatch):
    def interrupting(proceed, name, *arguments):
        found = proceed(name, *arguments)
        if name == "run_calls" and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return found

    def train(model):
        for _ in range(WARM):
            usual(model)
        model.head.register_forward_hook(lambda *given: kept.append(given[-1]))
        with contextlib.suppress(KeyboardInterrupt), native_library.intercepted(interrupting):
            model(*model.batch())
        return kept.pop().detach(), [*model.buffers()]

    sent, kept, model = [], [], Images()
    assert_close(outcome(accelerate(train), model), outcome(train, model), atol=1e-4, rtol=1e-4)
    assert sent


@pytest.mark.parametrize("value", range(-2, 8))
def test_a_count_knows_the_values_that_take_the_same_path(value):
    def path(n):
        return (n > 5,) if n >= 2.5 else (bool(n), n <= -2)

    count = Count(value, 0)
    assert path(count) == path(value)
    assert all(path(n) == path(value) for n in range(-4, 10) if count.low <= n <= count.high)
    assert value < 3 or count.low < count.high
    assert [*range(count)] == [*range(value)] and count.low == count.high == value
