"""`precision="int16"` and `"auto"`, which choose an arithmetic for each operator."""

import math
import warnings

import forcing
import operators
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.autotune import Tuner, timer
from nano_accel.ops import arithmetic
from nano_accel.system import native_library

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="it needs the native library")

ERRORS = {"int16": 1e-3, "bf16": 3e-2, "bf16 oneDNN": 3e-2}


@pytest.fixture(autouse=True)
def has_both(monkeypatch):
    monkeypatch.setattr(arithmetic, "fast_here", lambda: ("int16", "bf16"))


def favour(monkeypatch, *winners):
    def choose(tuner, key, names, measure):
        tuner.choices[key] = next((name for name in winners if name in names), names[0])
        return tuner.choices[key]

    monkeypatch.setattr(Tuner, "choose", choose)


class Text(nn.Sequential):
    """With `reads`, it reads only that many of the rows."""

    def __init__(self, reads=None):
        super().__init__(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
        self.reads = reads

    def forward(self, x):
        return super().forward(x)[:, : self.reads].tanh()


def text(reads=None):
    return Text(reads), torch.randn(4, 160, 256)


def vision():
    layers = nn.Conv2d(64, 128, 1), nn.GELU(), nn.Conv2d(128, 64, 3, 2, 1)
    return nn.Sequential(*layers), operators.image(4, 64, 16, 16).detach()


class Attention(nn.Linear):
    def forward(self, x):
        return F.scaled_dot_product_attention(super().forward(x), x, x, is_causal=True)


def attending():
    return Attention(32, 32), torch.randn(2, 4, 160, 32)


def results(model, x):
    output = model(x.requires_grad_())
    return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])


def run(make, **flags):
    torch.manual_seed(0)
    fast = accelerate(results, **flags)
    with forcing.native_calls() as kernels:
        return fast(*make()), kernels, fast.report


@pytest.mark.parametrize("winner", ERRORS)
@pytest.mark.parametrize("make", [text, vision])
@pytest.mark.parametrize("disable", [(), ("graph",)])
def test_auto_runs_the_winner_on_float32_tensors(monkeypatch, winner, make, disable):
    favour(monkeypatch, winner, "NHWC")
    (found, kernels, report), (expected, *_) = (
        run(make, precision="auto", disable=disable),
        run(make),
    )
    assert winner in report.tuned.values()
    assert (f"{winner}_gemm" in kernels) == (winner != "bf16 oneDNN")
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (torch.float32, theirs.shape)
        assert 0 < (ours - theirs).norm() < ERRORS[winner] * theirs.norm()


@pytest.mark.parametrize(
    ("winner", "disable", "make"),
    [
        ("bf16 PyTorch", "graph", lambda: (Attention(16, 16), torch.randn(2, 4, 256, 16))),
        ("bf16 fused", (), attending),
        ("bf16 fused", "graph", attending),
        ("bf16 oneDNN", (), lambda: (nn.ConvTranspose2d(64, 32, 4, 2, 1), vision()[1])),
    ],
)
def test_attention_and_transposed_convolutions_may_run_in_bf16(monkeypatch, winner, disable, make):
    favour(monkeypatch, winner)
    found, _, report = run(make, precision="auto", disable=disable)
    assert winner in report.tuned.values()
    for ours, theirs in zip(found, run(make)[0], strict=True):
        assert ours.dtype is torch.float32
        assert 0 < (ours - theirs).norm() < ERRORS["bf16"] * theirs.norm()


@pytest.mark.parametrize(
    ("winner", "disable", "make"),
    [
        ("int16 fused", (), attending),
        ("int16 fused", "graph", attending),
        ("int16 Winograd", (), lambda: (nn.Conv2d(64, 32, 3, 1, 1), vision()[1])),
        ("int16 Winograd", "graph", lambda: (nn.Conv2d(64, 32, 3, 1, 1), vision()[1])),
        ("int16", (), lambda: (nn.Conv1d(64, 64, 5), torch.randn(4, 64, 99))),
        ("int16", (), lambda: (nn.ConvTranspose2d(64, 80, 2, 2), vision()[1])),
        ("int16", (), lambda: (nn.ConvTranspose2d(64, 80, 4, 2, 1), vision()[1])),
        ("int16", (), lambda: (nn.ConvTranspose2d(64, 80, 3, 3, 1, 2, dilation=2), vision()[1])),
    ],
)
def test_attention_and_every_kind_of_convolution_may_run_in_int16(
    monkeypatch, winner, disable, make
):
    favour(monkeypatch, winner, "NHWC")
    found, _, report = run(make, precision="int16", disable=disable)
    assert winner in report.tuned.values()
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, run(make)[0], strict=True)]
    assert min(errors[:3]) > 1e-6
    assert max(errors) < ERRORS["int16"]


def test_attention_in_the_graph_is_timed_with_its_backward_pass(monkeypatch):
    calls, call = [], native_library.call

    def noting(name, *given):
        if name in ("attention_forward", "attention_backward"):
            calls.append((name, given[-1][-1]))
        return call(name, *given)

    monkeypatch.setattr(native_library, "call", noting)
    monkeypatch.setattr(Tuner, "choose", lambda tuner, key, names, measure: measure())
    report = run(attending, precision="auto")[2]
    assert len({*calls}) == 4
    assert calls[-2][1] == calls[-1][1]
    assert report.operators["attention"] == 1


def test_bf16_products_run_between_the_graphs_fused_passes(monkeypatch):
    favour(monkeypatch, "bf16")

    def make():
        return nn.Sequential(
            attending()[0], nn.Linear(32, 256), nn.LayerNorm(256), Text()
        ), attending()[1]

    coarse, exact = (run(make, precision=each)[1] for each in ("auto", None))
    assert "bf16_gemm" in coarse
    assert (
        coarse
        >= {name for name in exact if "gemm" not in name}
        >= {"attention_backward", "run_program"}
    )


@pytest.mark.parametrize("disable", [(), ("graph",)])
def test_products_that_skip_rows_are_in_int16_too(monkeypatch, disable):
    favour(monkeypatch, "int16")
    torch.manual_seed(0)
    made = text(60)
    run(lambda: made, precision="int16", disable=disable)  # this checks the skipped rows in float32
    found, kernels, _ = run(lambda: made, precision="int16", disable=disable)
    assert {name for name in kernels if name.endswith("gemm")} == {"int16_gemm"}
    assert not found[1][:, 60:].any()
    for ours, theirs in zip(found, run(lambda: text(60))[0], strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("make", [text, vision])
def test_where_float32_wins_auto_changes_no_bit(monkeypatch, make):
    favour(monkeypatch, "GEMM", "direct", "NHWC")
    assert all(map(torch.equal, run(make, precision="auto")[0], run(make)[0]))


@pytest.mark.parametrize("make", [text, vision])
def test_the_default_offers_no_coarse_arithmetic(monkeypatch, make):
    favour(monkeypatch, *ERRORS, "NHWC")
    run(make, precision="int16")
    assert ERRORS.keys().isdisjoint(run(make)[2].tuned.values())


@pytest.mark.parametrize(
    ("precision", "seconds", "expected"),
    [("auto", 0.9, True), ("auto", 0.98, False), ("int16", 1.02, True), ("int16", 1.1, False)],
)
def test_a_close_race_goes_to_what_was_asked_for(monkeypatch, precision, seconds, expected):
    def times(steps, *_):
        return {name: seconds if name == "int16" else 1.0 for name in steps}

    monkeypatch.setattr(timer, "times", times)
    monkeypatch.setattr(Tuner, "choose", lambda tuner, key, names, measure: measure())
    assert ("int16_gemm" in run(text, precision=precision)[1]) == expected


@pytest.mark.parametrize(("precision", "expected"), [("auto", False), ("int16", True)])
def test_without_tuning_only_int16_is_coarse(precision, expected):
    assert ("int16_gemm" in run(text, precision=precision, disable="tuning")[1]) == expected


@pytest.mark.parametrize(("make", "kernel"), [(text, "gemm"), (vision, "direct_forward")])
def test_without_tuning_float32_runs_in_our_kernels_on_x86(make, kernel):
    is_x86 = native_library.loaded().variant.startswith("avx")
    assert kernel in run(make, disable="tuning")[1] or not is_x86


@pytest.mark.parametrize(("fast", "count"), [((), 1), (("int16",), 0)])
def test_a_cpu_without_fast_int16_gets_one_warning(monkeypatch, fast, count):
    monkeypatch.setattr(arithmetic, "fast_here", lambda: fast)
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(text, precision="int16", disable="tuning")
    assert [each.category for each in caught] == [NanoAccelWarning] * count
    assert all("int16 is no faster" in str(each.message) for each in caught)


@pytest.mark.slow
def test_workers_multiply_in_int16():
    def loss(model, x):
        return model(x).square().mean().item()

    model, x = text()
    found = accelerate(loss, precision="int16", num_processes=2, disable="tuning")(model, x)
    assert found != loss(model, x)
    assert math.isclose(found, loss(model, x), rel_tol=1e-4)


def assert_as_pytorch_in_int16(function, case):
    def in_int16(function, **flags):
        return accelerate(function, precision="int16", **flags)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "accelerate", in_int16)
        patch.setitem(forcing.TURNS, "coarse", ("int16", "NHWC", "int16 or sparse GEMM"))
        case.turn = "coarse"
        with forcing.native_calls() as kernels:
            operators.assert_as_pytorch(function, case, tolerance=2e-3)
    return kernels


@settings(max_examples=30, derandomize=True, deadline=None)
@given(operators.cases([(3, 7, 40), (24, 40), (24,)]))
def test_a_linear_layer_behaves_as_pytorchs(case):
    assert "int16_gemm" in assert_as_pytorch_in_int16(F.linear, case)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.data(),
    st.sampled_from([(1, 1), (1, 1), (2, 3), (3, 3)]),
    st.sampled_from([1, 2, (3, 2)]),
    st.sampled_from([0, 0, 1, (2, 0)]),
    st.sampled_from([1, 2]),
)
def test_a_convolution_behaves_as_pytorchs(data, taps, stride, padding, dilation):
    shapes = [(2, 65, 9, 8), (64, 65, *taps), (64,)]
    case = data.draw(operators.cases(shapes, layouts=("nhwc",), special=(0,)))

    def convolve(*operands):
        return F.conv2d(*operands, stride, padding, dilation)

    assert "int16_gemm" in assert_as_pytorch_in_int16(convolve, case)
