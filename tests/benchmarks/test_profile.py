import signal
import sys

import pytest
import torch
from torch import nn

from benchmarks.profile import arithmetic, breakdown, kinds, report
from benchmarks.profile.breakdown import Breakdown, Sample, Span
from nano_accel import accelerate
from nano_accel.system import interrupts

MS = 1_000_000


@pytest.mark.parametrize(
    ("layer", "shape", "multiplications"),
    [
        (nn.Linear(8, 4), (16, 8), 16 * 8 * 4),
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 5, 5), 2 * 25 * 8 * 9),
        (nn.ConvTranspose2d(4, 2, 2, 2), (2, 4, 5, 5), 2 * 25 * 4 * 2 * 4),
    ],
)
def test_flops_are_counted_forward_and_backward(layer, shape, multiplications):
    x = torch.randn(shape, requires_grad=True)
    assert arithmetic.flops_of(lambda: layer(x).sum().backward()) == 3 * 2 * multiplications


@pytest.mark.parametrize(
    ("part", "names"),
    [
        (kinds.MATMULS, "aten::addmm aten::convolution_backward native::winograd_forward"),
        (kinds.MATMULS, "native::fused_gemm mkldnn::_linear_pointwise native::gru_forward"),
        (kinds.MEMORY, "aten::copy_ aten::upsample_bilinear2d native::adam_step aten::tanh"),
        (kinds.MEMORY, "aten::index_select aten::select_backward native::run_program"),
        (kinds.VIEWS, "aten::t aten::as_strided aten::empty_like aten::resolve_conj"),
        (None, "Optimizer.step#Adam.step AddmmBackward0"),
    ],
)
def test_operators_are_sorted_by_their_work(part, names):
    assert {*map(kinds.of_operator, names.split())} == {part}


def test_a_frame_is_ours_only_inside_the_package():
    assert kinds.of_frame(sys._getframe()) == kinds.THEIR_PYTHON
    assert interrupts.held(lambda: kinds.of_frame(sys._getframe(1))) == kinds.OUR_PYTHON


def test_time_between_operators_is_divided_as_the_samples_are():
    """The second sample fell due inside an operator, so it says nothing about Python."""
    parts = {1: kinds.OUR_PYTHON, 8: kinds.AUTOGRAD, 9: kinds.THEIR_PYTHON, 10: kinds.THEIR_PYTHON}
    spans = [Span(at * MS, at * MS + 1, f"at {at}") for at in parts]
    spans += [Span(0, 10 * MS + 1, "profile::call"), Span(MS + 1, 8 * MS, "aten::addmm")]
    spans += [Span(2 * MS, 4 * MS, "aten::copy_")]
    found = breakdown.divide(spans, {f"at {at}": Sample(part, 9) for at, part in parts.items()})
    ms = {part: round(seconds * 1e3, 3) for part, seconds in found.parts.items() if seconds}
    assert ms == {kinds.OUR_PYTHON: 1, kinds.THEIR_PYTHON: 2, kinds.MEMORY: 2, kinds.MATMULS: 5}


@pytest.mark.usefixtures("kernels")
@pytest.mark.timeout(method="thread")  # the profile needs SIGALRM
def test_a_real_profile_names_our_kernels_and_pytorchs_operators():
    model = nn.Sequential(nn.Dropout(), nn.Linear(4096, 2))
    step = accelerate(lambda model: model(torch.randn(64, 4096)).sum().backward())
    handler = signal.getsignal(signal.SIGALRM)
    found = breakdown.measure(lambda: step(model))
    assert {name.partition("::")[0] for name in found.operators} >= {"native", "aten"}
    assert all(found.parts[part] for part in (kinds.OUR_PYTHON, kinds.MEMORY, kinds.MATMULS))
    assert signal.getsignal(signal.SIGALRM) == handler


def test_the_text_gives_the_share_of_the_peak():
    found = Breakdown({kinds.OUR_PYTHON: 1, kinds.MATMULS: 3}, {"aten::mm": (3, 20)})
    text = " ".join(report.text(found, 10, 5, flops=600e9, peak=400e9).split())
    assert "| our Python | 100.000 | 25.0% |" in text
    assert "reach 200 GFLOP/s, 50% of the measured peak of 400" in text
