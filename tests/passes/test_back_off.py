"""A model that is faster without us runs as in plain, and such a run can be repeated."""

import copy

import pytest
import torch
from torch import nn

from nano_accel import accelerate, checkpoint
from nano_accel.autotune import Tuner
from nano_accel.autotune.trial import IN_TURN
from nano_accel.capture import loop
from nano_accel.passes.back_off import AgainstPlain as Trial

ACCELERATED, PLAIN = Trial.usual, Trial.rival

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def ways(ours, plain, in_kernels=0.0, steps=18, trial=None):
    """A letter for each step of a model that takes those times."""
    trial, tuner, taken = trial or Trial("model"), Tuner(), ""
    with tuner.measuring():
        for _ in range(steps):
            taken += "p" if (is_plain := trial.is_rivals_turn(tuner)) else "a"
            if trial.choice == IN_TURN:
                trial.add(is_plain, plain if is_plain else ours, in_kernels * (not is_plain))
    return taken


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((1, 0.1, 0.6), "aaaaaaaaaaaaaaaaaa"),
        ((1, 0.1, 0.3), "aaaaaaaaaaaaaaaaaa"),
        ((0.1, 0.2, 0.03), "aaappaaaaaaaaaaaaa"),
        ((1, 2), "aaappaaaaaaaaaaaaa"),
        ((1, 1.2), "aaappapapaaaaaaaaa"),
        ((1, 1.05), "aaappapapapapapaaa"),
        ((1, 0.95), "aaappapapapapapppp"),
        ((1, 0.3), "aaappppppppppppppp"),
    ],
)
def test_a_trial_is_as_short_as_the_difference_allows_and_repeats(times, expected):
    assert ways(*times) == expected
    assert ways(7, 7) == expected  # the clock no longer matters
    for done in (2, 5, 16):
        (resumed := Trial("model")).restart(done)
        assert ways(7, 7, steps=18 - done, trial=resumed) == expected[done:]


def test_a_resumed_trial_whose_choices_are_gone_measures_again():
    (resumed := Trial("model")).restart(15)
    assert ways(1, 0.3, trial=resumed) == "aaappppppppppppppp"


def test_a_slow_first_step_of_plain_does_not_decide():
    trial, tuner = Trial("model"), Tuner()
    with tuner.measuring():
        for seconds in (9, 2, 2, 30, 1):
            trial.add(trial.is_rivals_turn(tuner), seconds, 0)
        assert trial.is_rivals_turn(tuner) and trial.choice == PLAIN


def test_a_model_of_many_small_operations_is_recorded_only_once(tmp_path):
    model = nn.Sequential(nn.Linear(256, 64), *(nn.LayerNorm(64) for _ in range(20)))
    fast = accelerate(lambda: [model(torch.ones(128, 256)).sum().backward() for _ in range(3)])
    fast()
    assert fast.report.uses["graph"] == 1
    checkpoint.save(tmp_path / "run.pt", model=model)
    model = copy.deepcopy(model)
    checkpoint.load(tmp_path / "run.pt", model=model)
    fast()
    assert "too small" in fast.report.skipped["graph"]


@pytest.fixture
def choice(request, monkeypatch):
    """What the clock is taken to say, once it has seen both ways twice."""

    def measured(trial, margin):
        return request.param if trial.steps >= 5 else IN_TURN

    monkeypatch.setattr(Trial, "_measured", measured)
    return request.param


def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 4))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(200 + int(torch.randint(50, ())), 128)).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("choice", [PLAIN, ACCELERATED], indirect=True)
def test_the_slower_way_ends_and_the_report_says_so(choice):
    fast = accelerate(train)
    torch.testing.assert_close(fast(*make(), 12), train(*make(), 12), atol=1e-4, rtol=1e-4)
    assert fast.report.uses["graph"] == (3 if choice == PLAIN else 10)
    assert choice in fast.report.tuned.values()
    assert ("measured faster" in str(fast.report)) == (choice == PLAIN)
    assert fast.report.gains["Sequential"] > 0 and "as plain's" in str(fast.report)


@pytest.mark.parametrize("choice", [PLAIN], indirect=True)
def test_a_run_has_the_same_bits_again_in_single_steps_and_when_resumed(choice, tmp_path):
    fast = accelerate(train)
    first = fast(*make(), 12)
    others = [fast(*make(), 12)]
    objects = make()
    others.append([fast(*objects, 1) for _ in range(12)][-1])
    for done in (4, 9):
        model, optimizer = make()
        fast(model, optimizer, done)
        checkpoint.save(tmp_path / "run.pt", model=model, optimizer=optimizer)
        model, optimizer = make()
        checkpoint.load(tmp_path / "run.pt", model=model, optimizer=optimizer)
        others.append(fast(model, optimizer, 12 - done))
    for each in others:
        torch.testing.assert_close(each, first, atol=0, rtol=0)


@pytest.mark.parametrize("choice", [PLAIN], indirect=True)
def test_inference_has_a_trial_of_its_own(choice):
    @accelerate
    def function(model, optimizer):
        with torch.no_grad():
            for _ in range(12):
                model(torch.ones(256, 128))
        train(model, optimizer, 3)

    function(*make())
    assert function.report.uses["graph"] == 3 + 3


@pytest.mark.parametrize("choice", [PLAIN], indirect=True)
@pytest.mark.parametrize("flags", [{"disable": ["tuning"]}, {"channels_last": True}], ids=str)
def test_flags_keep_it_accelerated(choice, flags):
    fast = accelerate(train, **flags)
    fast(*make(), 12)
    assert fast.report.uses["graph"] == 12


def under_autocast(model, steps):
    """For each step, whether its model's call ran under autocast."""
    found = []
    model[0].register_forward_hook(lambda *_: found.append(torch.is_autocast_enabled("cpu")))
    for _ in range(steps):
        model(torch.ones(8, 128)).sum().backward()
    return found


@pytest.mark.filterwarnings("ignore:This CPU has no native")
class TestUnderBf16:
    @pytest.mark.parametrize("choice", [PLAIN], indirect=True)
    def test_a_model_ends_in_float32_where_that_is_faster(self, choice):
        fast = accelerate(under_autocast, precision="bf16")
        assert fast(make()[0], 14) == [True] * 11 + [False] * 3
        assert "measured faster" in str(fast.report)

    @pytest.mark.parametrize("choice", [PLAIN, ACCELERATED], indirect=True)
    def test_a_small_model_gets_a_plan(self, choice, monkeypatch):
        monkeypatch.setattr(loop.Loop, "_faster", lambda _: loop.PLAN)
        fast, model, plain = accelerate(under_autocast, precision="bf16"), make()[0], make()[0]
        fast(model, 16), model.zero_grad()
        assert fast(model, 8) == under_autocast(plain, 8)
        assert fast.report.uses["plans"] == 8
        torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)

    @pytest.mark.parametrize("choice", [PLAIN], indirect=True)
    @pytest.mark.parametrize(
        "look", [lambda y: y.dtype, repr, lambda y: y], ids=["dtype", "repr", "kept"]
    )
    def test_a_model_whose_bf16_the_user_sees_keeps_it(self, choice, look):
        model, seen = make()[0], []
        model[0].register_forward_hook(lambda _, __, output: seen.append(look(output)))
        assert all(accelerate(under_autocast, precision="bf16")(model, 30))

    @pytest.mark.parametrize("choice", [PLAIN], indirect=True)
    @pytest.mark.parametrize("flags", [{"disable": ["tuning"]}, {"precision": 16}], ids=str)
    def test_flags_keep_autocast(self, choice, flags):
        assert all(accelerate(under_autocast, **{"precision": "bf16"} | flags)(make()[0], 30))
