"""Operators that work on each value by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from nano_accel.ir.expression import Expression, Term, make, where
from nano_accel.ir.nodes import Bernoulli, View
from nano_accel.ops import dropout
from nano_accel.ops.lowerings.builder import Builder, lowers, require


def if_equal(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_equal", a, b, yes, no)


def if_greater(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_greater", a, b, yes, no)


def if_at_least(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_at_least", a, b, yes, no)


def _sign(x: Expression) -> Expression:
    return if_greater(x, 0.0) - if_greater(0.0, x)


def _divide(x: Term, other: Term, rounding_mode: str | None = None) -> Expression:
    require(rounding_mode is None)
    return make("div", x, other)


def _power(x: Any, exponent: Any) -> Term:
    require(isinstance(x, Expression) and not isinstance(exponent, Expression))
    root, square = make("sqrt", x), x * x
    known = {1: x, 2: square, 3: square * x, 0.5: root, -0.5: 1 / root, -1: 1 / x, -2: 1 / square}
    require(exponent == 0 or exponent in known)
    return known.get(exponent, 1.0)


def clamp(x: Expression, min: Any = None, max: Any = None) -> Expression:
    if isinstance(min, Expression) or isinstance(max, Expression):
        x = x if min is None else make("maximum", x, min)
        return x if max is None else make("minimum", x, max)
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    require(low <= high)
    return make("clamp", x, low=low, high=high)


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    return if_greater(x * beta, threshold, x, make("log1p", make("exp", x * beta)) / beta)


def _softplus_backward(grad: Expression, x: Expression, beta: float, threshold: float) -> Term:
    power = make("exp", x * beta)
    return if_greater(x * beta, threshold, grad, grad * power / (power + 1.0))


def _elu(x: Expression, alpha: float = 1, scale: float = 1, inner: float = 1) -> Expression:
    return if_at_least(x, 0.0, x * scale, make("expm1", x * inner) * (alpha * scale))


def _elu_backward(
    grad: Expression, alpha: float, scale: float, inner: float, is_result: bool, x: Expression
) -> Expression:
    slope = x + alpha * scale if is_result else make("exp", x * inner) * (alpha * scale)
    return if_at_least(0.0, x, grad * inner * slope, grad * scale)


def _log_sigmoid_backward(grad: Expression, x: Expression, tail: Expression) -> Expression:
    share = tail / (tail + 1.0)
    return if_greater(0.0, x, 1.0 - share, share) * grad


def _gelu(operation: str, *terms: Expression, approximate: str = "none") -> Expression:
    require(approximate == "none")
    return make(operation, *terms[::-1])


_AS_IN_C = "abs cos erf exp expm1 log log1p maximum minimum sigmoid sin sqrt tanh"
# With expressions for tensors.
EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, other, alpha=1: x + other * alpha,
    "sub": lambda x, other, alpha=1: x - other * alpha,
    "rsub": lambda x, other, alpha=1: other - x * alpha,
    "mul": lambda x, other: x * other,
    "div": _divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / make("sqrt", x),
    "pow": _power,
    **{name: functools.partial(make, name) for name in _AS_IN_C.split()},
    "sgn": _sign,
    "sign": _sign,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "hardtanh": lambda x, low=-1.0, high=1.0: clamp(x, low, high),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "relu": lambda x: clamp(x, 0.0),
    "leaky_relu": lambda x, slope=0.01: where(x, x, x * slope),
    "silu": lambda x: make("silu", x),
    "gelu": functools.partial(_gelu, "gelu"),
    "threshold_backward": lambda grad, x, threshold: make("above", x, grad, low=threshold),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x, grad, grad * slope),
    "tanh_backward": lambda grad, y: grad * make("fma", -y, y, 1.0),
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "silu_backward": lambda grad, x: make("silu_backward", x, grad),
    "gelu_backward": functools.partial(_gelu, "gelu_backward"),
    "eq": if_equal,
    "ne": lambda a, b: if_equal(a, b, 0.0, 1.0),
    "gt": if_greater,
    "lt": lambda a, b: if_greater(b, a),
    "ge": if_at_least,
    "le": lambda a, b: if_at_least(b, a),
    "isnan": lambda x: if_equal(x, x, 0.0, 1.0),
    "logical_not": lambda x: if_equal(x, 0.0),
    "logical_and": lambda a, b: if_equal(a, 0.0, 0.0, if_equal(b, 0.0, 0.0, 1.0)),
    "logical_or": lambda a, b: if_equal(a, 0.0, if_equal(b, 0.0, 0.0, 1.0), 1.0),
    "bitwise_not": lambda x: if_equal(x, 0.0),
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a + b,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "copy": lambda _, source, non_blocking=False: source,
}


def _pointwise(build: Callable[..., Any], b: Builder, *args: Any, **kwargs: Any) -> None:
    b.map(b.result, build, *args, **kwargs)


for _name, _build in EXPRESSIONS.items():
    lowers(_name)(functools.partial(_pointwise, _build))


@lowers("log_sigmoid_forward")
def _log_sigmoid_forward(b: Builder, x: View) -> None:
    """PyTorch's backward reads the second result."""
    require(b.results[1].shape == x.shape and x.is_contiguous)
    tail = b.map(b.results[1], lambda x: make("exp", -make("abs", x)), x)
    b.map(b.result, lambda x, tail: clamp(x, None, 0.0) - make("log1p", tail), x, tail)


def _halves(x: View, dim: int) -> tuple[View, View]:
    half = x.shape[dim] // 2
    return x.narrowed(dim, 0, half), x.narrowed(dim, half, half)


@lowers("glu")
def _glu(b: Builder, x: View, dim: int = -1) -> None:
    b.map(b.result, lambda value, gate: value * make("sigmoid", gate), *_halves(x, dim))


@lowers("glu_backward")
def _glu_backward(b: Builder, grad: View, x: View, dim: int) -> None:
    (value, gate), (of_value, of_gate) = _halves(x, dim), _halves(b.result, dim)
    share = b.map(b.new(gate.shape), functools.partial(make, "sigmoid"), gate)
    b.map(of_value, lambda share, grad: share * grad, share, grad)
    b.map(of_gate, lambda s, value, grad: (1.0 - s) * s * value * grad, share, value, grad)


@lowers("bernoulli")
def _bernoulli(b: Builder, x: View, p: Any = 0.5, generator: None = None) -> None:
    """In place, PyTorch draws in the order of the memory."""
    require(b.result == x and x.is_dense and dropout.can_draw(p))
    mask = b.new((x.numel,), torch.bool)
    b.nodes.append(Bernoulli(mask, p))
    b.copy(x, mask.strided(x.shape, x.strides))
