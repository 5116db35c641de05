"""PyTorch's own samples give plain's values, gradients, strides, dtypes, aliases and errors."""

import functools
import random

import pytest
import samples
import torch
from sample_calls import Setting, outcome_of

from nano_accel import accelerate
from nano_accel.graph.rules import RULES

FUNCTIONS = {}
for function in RULES:
    FUNCTIONS.setdefault(samples.name_of(function), []).append(function)
# Each rounds once, or not at all, so its values must be plain's to the last bit.
EXACT = """
add radd iadd sub isub rsub mul rmul imul div idiv rdiv truediv true_divide neg abs square
reciprocal relu relu6 leaky_relu hardtanh hardsigmoid hardswish clamp clip where masked_fill dropout
"""
RECORDED_MODULES = """
Linear Conv1d Conv2d ConvTranspose1d ConvTranspose2d BatchNorm1d BatchNorm2d GroupNorm LayerNorm
RMSNorm MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d
AdaptiveMaxPool2d ZeroPad2d ReflectionPad2d GELU ReLU SiLU Hardswish Softmax CrossEntropyLoss
TransformerEncoderLayer TransformerDecoderLayer
"""
LAYOUTS_IN_TURN = [
    ["transposed"],
    ["channels last"],
    ["convolved"],
    ["contiguous", "batch last", "with gaps"],
]
EXTENT = pytest.mark.parametrize(
    "is_whole",
    [
        pytest.param(False, id="some"),
        pytest.param(True, id="all", marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
    ],
)


def differences(cases, is_exact=False, **flags):
    """Gives them, and in how many cases the call was recorded."""
    expected = [outcome_of(*case) for case in cases]
    with accelerate(**flags) as report:
        found = [outcome_of(*case, report) for case in cases]
    assert not report.failed
    wrong = [
        f"{difference} of {described(case[0])}, {case[1]}"
        for case, ours, plain in zip(cases, found, expected, strict=True)
        if (difference := first_difference(case, ours, plain, is_exact))
    ]
    return wrong, sum(each.was_recorded for each in found)


def first_difference(case, ours, plain, is_exact):
    for name in plain.facts | ours.facts:
        if ours.facts.get(name) != plain.facts.get(name):
            return f"{name}: {ours.facts.get(name)}, and in plain {plain.facts.get(name)},"
    precise = functools.cache(lambda: outcome_of(*case, dtype=torch.float64))
    # Its backward rounds a product of a bf16 operand and a number, also for a float32 gradient.
    is_coarse = "addcmul" in str(case[0].function) and "bfloat16" in str(described(case[0]))
    for kind in ("values", "gradients"):
        rounding = 2**-7 if is_coarse and kind == "gradients" else 2e-5
        for place, theirs in getattr(plain, kind).items():
            own = getattr(ours, kind)[place]
            if torch.allclose(own, theirs, rtol=0, atol=0, equal_nan=True):
                continue
            # With an `alpha`, PyTorch's vector code rounds once and its scalar code twice.
            if is_exact and kind == "values" and "alpha" not in case[0].kwargs:
                return f"the last bits of value {place}"
            if kind == "gradients" and "conv" in str(case[0].function).lower():
                own, theirs = where_both_are_finite(own, theirs)
            if not is_near(own, theirs, getattr(precise(), kind)[place], rounding):
                return f"{kind} {place}: {own.flatten()[:6]}, and in plain {theirs.flatten()[:6]},"
    return None


def where_both_are_finite(ours, plain):
    """PyTorch's convolutions differ on whether an infinity meets the zeros of their padding."""
    if ours.isfinite().all() or plain.isfinite().all():
        return ours, plain
    both = ours.isfinite() & plain.isfinite()
    return ours.where(both, 0), plain.where(both, 0)


def is_near(ours, plain, precise, rounding):
    """Within rounding of the tensor's own size, or of what plain loses to cancellation."""
    finite = plain.isfinite()
    if not torch.equal(ours.isfinite(), finite):
        return False
    ours, plain, precise = ours[finite], plain[finite], precise[finite].nan_to_num(0, 0, 0)
    if not plain.numel():
        return True
    limit = rounding * plain.abs().max() + 8 * (plain - precise).abs().max() + 1e-6
    return bool((ours - plain).abs().max() <= limit)


def described(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{[*value.shape]}"
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    return [*map(described, value)] if isinstance(value, (tuple, list)) else value


def cases_of(given, is_whole, count, layouts=LAYOUTS_IN_TURN):
    """All as they are and in a layout of each group, or else `count` of them in one layout."""
    if not is_whole:
        picked, layouts = random.Random(0).sample(given, min(count, len(given))), sum(layouts, [])
        drawn = [(sample, Setting.drawn(seed, layouts)) for seed, sample in enumerate(picked)]
        return drawn + [(sample, Setting()) for sample in given[:1]]  # a draw may not be recorded
    return [
        (sample, setting)
        for seed, sample in enumerate(given)
        for setting in (Setting(), *(Setting.drawn(f"{seed}{n}", n) for n in layouts))
    ]


@EXTENT
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_with_a_rule_is_as_plain(name, is_whole):
    for function in FUNCTIONS[name]:
        theirs, own = samples.of_pytorch(function), samples.of_ours(function)
        assert theirs, "PyTorch has no samples by this name"
        cases = cases_of(theirs, is_whole, 10) + cases_of(own, is_whole, 10)
        wrong, recorded = differences(cases, name.strip("_") in EXACT.split())
        assert not wrong, "\n".join([f"{len(wrong)} of {len(cases)}", *wrong[:8]])
        assert recorded, "none of its samples was recorded"


@EXTENT
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_as_plain_between_convolutions_without_the_graph(name, is_whole):
    function = FUNCTIONS[name][-1]
    given = [
        sample
        for sample in samples.of_pytorch(function) + samples.of_ours(function)
        if any(getattr(each, "ndim", 0) == 4 for each in sample.args[:2])
    ]
    cases = cases_of(given, is_whole, 5, [["convolved"]])
    wrong, _ = differences(cases, disable=["graph"])
    assert not wrong, "\n".join([f"{len(wrong)} of {len(cases)}", *wrong[:8]])


@EXTENT
@pytest.mark.parametrize("part", range(8))
def test_a_module_is_as_plain(part, is_whole):
    modules = samples.databases()[1]
    assert {*RECORDED_MODULES.split()} <= {each.module_cls.__name__ for each in modules}
    for info in modules[part::8]:
        cases = cases_of([*samples.of_module(info)], is_whole, 4)
        wrong, recorded = differences(cases)
        assert not wrong, "\n".join([f"{info.name}: {len(wrong)} of {len(cases)}", *wrong[:8]])
        assert recorded or info.module_cls.__name__ not in RECORDED_MODULES.split(), info.name
