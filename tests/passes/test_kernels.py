"""Models with several of our kernels in them. tests/ops has each operator by itself."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nano_accel import NanoAccelWarning, accelerate
from nano_accel.ops import attention
from nano_accel.system import native_library

pytestmark = pytest.mark.usefixtures("every_pass_applies")
needs_library = pytest.mark.skipif(not native_library.loaded(), reason="no native library")


def test_images_of_one_pixel_keep_the_plain_strides(both):
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Upsample(2))
    found = both(lambda m, x: m(x).stride(), model, torch.randn(4, 16, 1, 1), channels_last=False)
    assert found[0] == found[1]


def gradients(model, x):
    output = model(x)
    output.square().mean().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def test_an_encoder_with_dropout_draws_the_plain_masks(both, monkeypatch):
    seen, products = [], attention._as_math
    monkeypatch.setattr(attention, "_as_math", lambda *a: seen.append(1) or products(*a))
    model, linear = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), F.linear
    assert_close(
        *both(gradients, model, torch.randn(3, 5, 16), disable="graph"), atol=1e-5, rtol=1e-4
    )
    assert seen
    assert F.linear is linear


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 16, 3), nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.MaxPool2d(2)]
    layers += [nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 4))


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    grad.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(model(dual)).tangent


@needs_library
@pytest.mark.parametrize("function", [gradients, penalty, jacobian, tangent])
@pytest.mark.parametrize("disable", [(), "graph"])
def test_every_way_of_differentiating_works(both, function, disable, monkeypatch):
    seen, call = set(), native_library.call
    monkeypatch.setattr(native_library, "call", lambda *a: seen.add(a[0]) or call(*a))
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    assert_close(
        *both(function, network(), x, channels_last=True, disable=disable), atol=1e-5, rtol=1e-4
    )
    ours = {"winograd", "max_pool", "norm", "depthwise", "direct"}
    forwards = {name.removesuffix("_forward") for name in seen if name.endswith("_forward")}
    forwards |= {"norm"} if "norm_coefficients" in seen else set()
    assert forwards == (set() if function is tangent else ours)
    assert seen.isdisjoint(["gelu", "run_program"]) == (function is tangent)


def test_without_the_library_pytorchs_kernels_run_and_the_report_says_so(both, monkeypatch):
    monkeypatch.setattr(native_library, "_load", lambda: "it was not built")
    monkeypatch.setattr(native_library, "_has_warned", False)
    fast = accelerate(gradients, channels_last=True)
    with pytest.warns(
        NanoAccelWarning, match="it was not built.*twice as long.*\nInstall"
    ) as caught:
        fast(network(), torch.randn(2, 2, 8, 8))
        assert_close(*both(gradients, network(), torch.randn(2, 2, 8, 8), channels_last=True))
    assert [each.filename for each in caught] == [__file__]
    for name in ("convolution", "pooling", "batch_norm", "group_norm", "gelu", "dropout", "lstm"):
        assert fast.report.skipped[name] == "the native library is missing (it was not built)"
    assert not re.search(r"\bours?\b", " ".join(fast.report.applied.values()))
