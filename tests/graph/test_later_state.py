"""Work that is done later is done in the state that the user's call had."""

import contextlib
import gc
import subprocess
import sys

import forcing
import pytest
import torch
import torch.nn.functional as F
from models import Language, Through, gradients, learn, padded
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nano_accel import accelerate
from nano_accel.autotune import Tuner, cache
from nano_accel.system.patching import patched

SHARED = {"num_processes": 2, "disable": ["tuning"]}
FLAGS = pytest.mark.parametrize(
    "flags",
    [{}, {"disable": ["graph"]}, SHARED, SHARED | {"disable": ["tuning", "graph"]}],
    ids=["graph", "operators", "shared graph", "shared operators"],
)


@FLAGS
def test_a_generator_that_is_frozen_for_the_critics_step_still_learns(as_plain, flags):
    def function(generator, critic):
        fake = generator(torch.randn(6, 8))
        generator.requires_grad_(False)
        critic(fake.detach()).mean().backward()
        generator.requires_grad_(True)
        critic(fake).square().mean().backward()
        return gradients(generator), gradients(critic)

    generator = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1024))
    as_plain(function, generator, nn.Linear(1024, 1), **flags)


@pytest.mark.parametrize("has_labels", [False, True])
def test_logits_that_are_first_read_while_the_model_is_frozen_have_their_history(
    as_plain, has_labels
):
    def function(model):
        logits = model(*padded()[: 1 + has_labels])["logits"]
        model.requires_grad_(False)
        with torch.no_grad():
            reference = model(padded()[0])["logits"]
        loss = (logits - reference).square().mean()
        model.requires_grad_(True)
        loss.backward()
        return gradients(model)

    model = Language()
    model.head = nn.Linear(16, 30 if has_labels else 1000)
    as_plain(function, model)


def test_a_weight_that_is_frozen_in_mid_call_learns_from_its_earlier_use(as_plain):
    class Freezing(nn.Linear):
        def forward(self, x):
            first = super().forward(x).tanh()
            self.weight.requires_grad = False
            second = super().forward(first)
            self.weight.requires_grad_()
            return second

    assert "graph" in as_plain(learn, Freezing(8, 8)).uses


class Attention(nn.Linear):
    def __init__(self, context):
        super().__init__(8, 8)
        self.context = context

    def forward(self, x):
        x = super().forward(x)
        with self.context():
            x = F.scaled_dot_product_attention(x, x, x)
        return x.tanh()


@FLAGS
@pytest.mark.parametrize("place", ["around the model", "inside it"])
def test_a_gradient_penalty_keeps_the_attention_backend_of_its_forward(as_plain, flags, place):
    def math():
        return sdpa_kernel(SDPBackend.MATH)

    def function(model):
        x = torch.randn(4, 2, 10, 8, requires_grad=True)
        with outer():
            score = model(x).square().sum()
        torch.autograd.grad(score, x, create_graph=True)[0].square().mean().backward()
        return gradients(model)

    outer, inner = (math, contextlib.nullcontext)[:: 1 if place == "around the model" else -1]
    as_plain(function, Attention(inner), **flags)


def test_a_default_dtype_that_changes_in_mid_call_is_that_of_each_line(as_plain):
    def function(x):
        counts = torch.ones(8, dtype=torch.uint8)
        first = x + counts * 0.1
        torch.set_default_dtype(torch.float64)
        try:
            return first + (x + counts * 0.1).sum()
        finally:
            torch.set_default_dtype(torch.float32)

    as_plain(learn, Through(function))


def test_choices_that_a_checkpoint_puts_in_force_hold_for_layers_that_have_run():
    def choose(tuner, key, candidates, measure):
        return favourite[0] if favourite[0] in candidates else candidates[0]

    def train(model):
        kernels = []
        for favourite[0] in ("GEMM", "PyTorch"):
            cache.adopt(cache.choices())
            with forcing.native_calls() as seen:
                model(torch.randn(4, 8))
            kernels.append(any("gemm" in name for name in seen))
        return kernels

    favourite = [None]
    with patched(Tuner, "choose", choose):
        assert accelerate(train)(Through(torch.sigmoid)) == [True, False]


def test_the_collectors_thresholds_stay_the_users():
    def own_setting(x):
        seen.append(gc.get_threshold())
        if len(seen) > 1:
            gc.set_threshold(900)
        return x

    before, seen, model = gc.get_threshold(), [], Through(own_setting)
    try:
        gc.set_threshold(700, 10, 10)
        after = accelerate(lambda: [(learn(model), gc.get_threshold())[1] for _ in range(2)])()
    finally:
        gc.set_threshold(*before)
    assert seen[0][0] > 700 and after == [(700, 10, 10), (900, 10, 10)]


def test_an_optimizer_can_be_made_after_a_process_has_begun_with_a_recorded_call():
    script = """
import torch, nano_accel
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1)
nano_accel.accelerate(lambda: Model(512, 512)(torch.ones(512, 512)))()
torch.optim.SGD(Model(1, 1).parameters()).step()
torch.compile(torch.neg, backend="eager")(torch.ones(1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
