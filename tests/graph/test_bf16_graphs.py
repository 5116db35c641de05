"""The graph under `precision="bf16"`, under the user's autocast, and with bf16 weights."""

import copy

import forcing
import pytest
import torch
import torch.nn.functional as F
from models import Language, gradients, padded
from random_graphs import RandomModel
from test_random_graphs import SEEDS, exercise
from torch import nn

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.system import cpus, native_library


@pytest.fixture(autouse=True)
def has_bf16(every_size_counts, monkeypatch):
    """Where the CPU has none, it is emulated."""
    monkeypatch.setattr(cpus, "has_native", lambda dtype: True)
    prefer("bf16", *forcing.TURNS["first"])


def prefer(*names):
    names = *names, "bf16 images"

    def choose(tuner, key, candidates, measure):
        return next((name for name in names if name in candidates), candidates[0])

    forcing.patch_until_released(Tuner, "choose", choose)


def error(found, expected):
    found, expected = (torch.cat([x.double().flatten() for x in xs]) for xs in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


class Block(nn.Module):
    def __init__(self, inputs, outputs, activation):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), activation
        )
        self.second = nn.Sequential(
            nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs),
            nn.GroupNorm(4, outputs),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x):
        x = self.first(x)
        return torch.cat([F.silu(self.second(x) + x), x], 1)


class Vision(nn.Sequential):
    def __init__(self):
        super().__init__(
            Block(3, 16, nn.Hardswish()),
            nn.AvgPool2d(2),
            Block(32, 24, nn.GELU()),
            nn.ConvTranspose2d(48, 16, 2, 2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 5),
        )

    def forward(self, x, labels):
        logits = super().forward(x.to(self[-1].weight.dtype))
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


class Wide(Language):
    def __init__(self):
        super().__init__()
        self.out = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))


def made(kind):
    torch.manual_seed(0)
    if kind == "text":
        return Wide(), padded()
    return Vision(), (torch.randn(6, 3, 12, 12), torch.randint(5, (6,)))


def step(model, batch, autocast=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = model(*batch)
    outputs["loss"].backward()
    return outputs, gradients(model)


@pytest.mark.parametrize("kind", ["text", "vision"])
@pytest.mark.parametrize("way", ["flag", "autocast", "weights"])
@pytest.mark.parametrize("winners", [("bf16", "GEMM"), ("bf16 oneDNN", "PyTorch")])
def test_it_stays_on_and_errs_no_more_than_pytorch(kind, way, winners):
    prefer(*winners, *forcing.TURNS["first"])
    model, batch = made(kind)
    if way == "weights":
        model.bfloat16()
    _, exact = step(copy.deepcopy(model).double(), batch)
    plain, theirs = step(copy.deepcopy(model), batch, way != "weights")
    fast = accelerate(step, precision="bf16" if way == "flag" else None)
    outputs, ours = fast(model, batch, way == "autocast")
    assert error(ours, exact) <= error(theirs, exact) * (1.1 if way == "weights" else 1)
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    for name, value in plain.items():
        assert outputs[name].dtype is (torch.float32 if way == "flag" else value.dtype)
        assert error([outputs[name]], [value]) < 0.03
    used = {*fast.report.uses, *fast.report.operators}
    assert used >= ({"skipped_rows", "attention"} if kind == "text" else {"group_norm", "graph"})


def test_hooks_and_forward_see_autocasts_dtypes():
    def seen(model, batch, autocast):
        found = []
        for layer in model.modules():
            layer.register_forward_hook(lambda _, x, y: found.append(getattr(y, "dtype", None)))
        step(model, batch, autocast)
        return found

    for kind in ("text", "vision"):
        expected = seen(*made(kind), True)
        assert torch.bfloat16 in expected
        assert accelerate(seen, precision="bf16")(*made(kind), False) == expected
        assert accelerate(seen)(*made(kind), True) == expected


def test_a_flags_outputs_keep_their_skipped_rows_waiting():
    def loop(model, batch):
        with forcing.native_calls() as calls:
            outputs, _ = step(model, batch)
        waits = "_nano_accel_pending" in vars(outputs["logits"])
        return outputs["logits"] + 0, waits, calls

    expected, *_ = loop(*made("text"))
    found, waits, calls = accelerate(loop, precision="bf16")(*made("text"))
    assert waits and "cross_entropy_backward" in calls and error([found], [expected]) < 0.02


@pytest.mark.parametrize("precision", ["bf16", "auto"])
def test_images_between_convolutions_are_held_in_bf16(precision):
    seen = set()

    def listen(proceed, name, *arguments):
        if name == "norm_forward":
            seen.add((arguments[0][0][0].dtype, arguments[1][0].dtype))
        return proceed(name, *arguments)

    expected = step(*made("vision"))[1]
    with native_library.intercepted(listen):
        outputs, found = accelerate(step, precision=precision)(*made("vision"))
    assert (torch.bfloat16, torch.bfloat16) in seen
    assert outputs["logits"].dtype is torch.float32 and error(found, expected) < 0.03


def test_a_product_that_the_model_keeps_from_autocast_stays_exact():
    class Careful(nn.Linear):
        def forward(self, x):
            first = super().forward(x)
            with torch.autocast("cpu", enabled=False):
                return super().forward(x).tanh(), first

    model, x = Careful(64, 64), torch.randn(64, 64)
    expected = model(x)
    found = accelerate(lambda model: model(x), precision="bf16")(model)
    assert error(found[:1], expected[:1]) < 1e-6 < 1e-4 < error(found[1:], expected[1:])


def test_a_rounding_that_the_user_asks_for_is_made():
    class Rounding(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (y - y.bfloat16().float()) * 256, y.to(torch.bfloat16).float()

    model, x = Rounding(8, 8), torch.randint(-999, 999, (16, 8)).float()
    nn.init.constant_(model.weight, 1), nn.init.zeros_(model.bias)
    fast = accelerate(lambda model: model(x))
    assert all(map(torch.equal, fast(model), model(x))) and fast.report.uses["graph"]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_under_the_users_autocast_a_weight_may_change_before_backward(is_frozen):
    def loop(model, x):
        with torch.autocast("cpu"):
            y = model(x.requires_grad_())
        with torch.no_grad():
            model[0].weight.mul_(-1)
        y.float().square().sum().backward()
        return [x.grad]

    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(40, 64)
    model.requires_grad_(not is_frozen)
    expected = loop(copy.deepcopy(model), x.clone())
    assert error(accelerate(loop)(model, x), expected) < 0.02


def under_autocast(model):
    forward = model.forward
    model.forward = torch.autocast("cpu", cache_enabled=False)(forward)
    try:
        return exercise(model)
    except (RuntimeError, TypeError) as refusal:
        return {"error": str(refusal)}


@pytest.mark.parametrize("part", range(2))
def test_a_random_graph_gives_what_autocast_does(part):
    """Up to rounding, which is as large as autocast's distance from float32."""
    fast, failures, compared = accelerate(under_autocast, disable="allocator"), [], 0
    for seed in range(part, SEEDS, 2):
        results = []
        for function in (under_autocast, fast, exercise):
            torch.manual_seed(seed)
            results.append(function(RandomModel(seed, 0.0)))
        expected, found, exact = results
        if found.keys() != expected.keys() or found.get("error") != expected.get("error"):
            failures.append((seed, found.get("error"), expected.get("error")))
            continue
        compared += "error" not in expected
        for name, value in expected.items():
            if not isinstance(value, torch.Tensor):
                is_same = found[name] == value
            elif is_same := (found[name].dtype, found[name].shape) == (value.dtype, value.shape):
                ours, theirs, third = (x.get(name, value).float() for x in (found, expected, exact))
                noise = (theirs - third).norm() if third.shape == value.shape else 0
                is_same = not (ours - theirs).norm() > 0.1 * theirs.norm() + 5 * noise + 0.02
            if not is_same:
                failures.append((seed, name))
    assert not failures and compared > SEEDS // 5
