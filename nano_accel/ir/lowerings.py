"""ATen's operators as nodes that our kernels run. Each lowering takes the operator's arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nano_accel.ir.nodes import Matmul, Node, Pointwise, View
from nano_accel.ops.expression import Expression, Term, load, make, where
from nano_accel.ops.program import Sizes, dense_strides

# Gives a contiguous float32 view of a new buffer.
Allocate = Callable[[Sizes], View]

_NONE, _MEAN = 0, 1  # as ATen numbers a loss's reductions
_MOST_DIMENSIONS = 5
_LONGEST_ROW = 1 << 14


class _NotLowered(Exception):
    """These arguments are left to PyTorch."""


def lowered(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], result: View, allocate: Allocate
) -> list[Node] | None:
    """`name` is the operator's, without its overload. One that works in place is as its twin."""
    name = name.removesuffix("_")
    try:
        if name in EXPRESSIONS:
            return [_pointwise(result, EXPRESSIONS[name], *args, **kwargs)]
        if name in CONSTANTS:
            return [_fill(result, CONSTANTS[name](*args))]
        if name in OTHERS:
            return OTHERS[name](result, allocate, *args, **kwargs)
    except _NotLowered:
        pass
    return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotLowered


def _pointwise(result: View, build: Callable[..., Term], *args: Any, **kwargs: Any) -> Pointwise:
    return _over(result.shape, result, build, *args, **kwargs)


def _over(
    shape: Sizes, result: View, build: Callable[..., Term], *args: Any, **kwargs: Any
) -> Pointwise:
    operands: list[View] = []

    def term(value: Any) -> Any:
        _require(type(value) is not complex)
        if type(value) is not View:
            return value
        operands.append(value)
        return load(len(operands) - 1)

    root = build(*map(term, args), **{name: term(value) for name, value in kwargs.items()})
    _require(len(shape) <= _MOST_DIMENSIONS)
    views = *operands, result
    _require(all(each.numel and each.dtype in (torch.float32, torch.bool) for each in views))
    root = root if isinstance(root, Expression) else make("constant", low=root)
    return Pointwise(result, operands, root, shape)


def _fill(result: View, value: Any) -> Pointwise:
    return _pointwise(result, lambda own: own, value)


def copy(result: View, source: View) -> Pointwise:
    return _fill(result, source)


def _if_equal(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_equal", a, b, yes, no)


def _if_greater(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_greater", a, b, yes, no)


def _if_at_least(a: Term, b: Term, yes: Term = 1.0, no: Term = 0.0) -> Expression:
    return make("if_at_least", a, b, yes, no)


def _sign(x: Expression) -> Expression:
    return _if_greater(x, 0.0) - _if_greater(0.0, x)


def _divide(x: Term, other: Term, rounding_mode: str | None = None) -> Expression:
    _require(rounding_mode is None)
    return make("div", x, other)


def _power(x: Any, exponent: Any) -> Term:
    _require(isinstance(x, Expression) and not isinstance(exponent, Expression))
    root, square = make("sqrt", x), x * x
    known = {1: x, 2: square, 3: square * x, 0.5: root, -0.5: 1 / root, -1: 1 / x, -2: 1 / square}
    _require(exponent == 0 or exponent in known)
    return known.get(exponent, 1.0)


def _clamp(x: Expression, min: Any = None, max: Any = None) -> Expression:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    _require(not any(isinstance(each, Expression) for each in (low, high)) and low <= high)
    return make("clamp", x, low=low, high=high)


def _gelu(operation: str, *terms: Expression, approximate: str = "none") -> Expression:
    _require(approximate == "none")
    return make(operation, *terms[::-1])


def _silu_backward(grad: Expression, x: Expression) -> Expression:
    gate = make("sigmoid", x)
    return grad * gate * (1.0 + x * (1.0 - gate))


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
    **{
        name: functools.partial(make, name)
        for name in ("abs", "erf", "exp", "log", "sigmoid", "sqrt", "tanh")
    },
    "sgn": _sign,
    "sign": _sign,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    # A NaN in either is the result.
    "minimum": lambda a, b: _if_equal(a, a, _if_greater(b, a, a, b), a),
    "maximum": lambda a, b: _if_equal(a, a, _if_greater(a, b, a, b), a),
    "relu": lambda x: _clamp(x, 0.0),
    "leaky_relu": lambda x, slope=0.01: where(x, x, x * slope),
    "silu": lambda x: x * make("sigmoid", x),
    "gelu": functools.partial(_gelu, "gelu"),
    "threshold_backward": lambda grad, x, threshold: make("above", x, grad, low=threshold),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x, grad, grad * slope),
    "tanh_backward": lambda grad, y: grad * make("fma", -y, y, 1.0),
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "silu_backward": _silu_backward,
    "gelu_backward": functools.partial(_gelu, "gelu_backward"),
    "eq": _if_equal,
    "ne": lambda a, b: _if_equal(a, b, 0.0, 1.0),
    "gt": _if_greater,
    "lt": lambda a, b: _if_greater(b, a),
    "ge": _if_at_least,
    "le": lambda a, b: _if_at_least(b, a),
    "isnan": lambda x: _if_equal(x, x, 0.0, 1.0),
    "logical_not": lambda x: _if_equal(x, 0.0),
    "logical_and": lambda a, b: _if_equal(a, 0.0, 0.0, _if_equal(b, 0.0, 0.0, 1.0)),
    "logical_or": lambda a, b: _if_equal(a, 0.0, _if_equal(b, 0.0, 0.0, 1.0), 1.0),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "copy": lambda _, source, non_blocking=False: source,
}
# The value that fills the result.
CONSTANTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: 0.0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1.0),
    **dict.fromkeys(("fill", "full", "full_like", "new_full", "scalar_tensor"), lambda *a: a[-1]),
}


def _summed(
    result: View, shape: Sizes, dims: Sequence[int], count: int, build: Any, *args: Any
) -> list[Node]:
    """The sums of `build(*args)` along `dims`, over `count`."""
    _require(result.is_contiguous and result.dtype is torch.float32)
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    sums = result._replace(shape=kept, strides=dense_strides(kept, range(len(kept))))
    nodes: list[Node] = [_over(shape, sums, build, *args)]
    return nodes + [_pointwise(result, _divide, result, count)] * (count != 1)


def _reduction(
    is_mean: bool, result: View, _: Allocate, x: View, dim: Any = None, *__: Any, dtype: Any = None
) -> list[Node]:
    dims = [each % max(len(x.shape), 1) for each in dim] if dim else range(len(x.shape))
    count = x.numel // max(result.numel, 1) if is_mean else 1
    return _summed(result, x.shape, dims, count, lambda own: own, x)


def _loss(result: View, x: View, target: View, reduction: int, build: Any) -> list[Node]:
    """`build` takes the difference."""
    _require(x.shape == target.shape)
    if reduction == _NONE:
        return [_pointwise(result, lambda a, b: build(a - b), x, target)]
    dims, count = range(len(x.shape)), x.numel if reduction == _MEAN else 1
    return _summed(result, x.shape, dims, count, lambda a, b: build(a - b), x, target)


def _loss_backward(result: View, *given: Any, slope: Any) -> list[Node]:
    grad, x, target, reduction = given
    share = 1 / max(x.numel, 1) if reduction == _MEAN else 1
    return [_pointwise(result, lambda g, a, b: slope(a - b) * share * g, grad, x, target)]


def _mse(result: View, _: Allocate, x: View, target: View, reduction: int = _MEAN) -> list[Node]:
    return _loss(result, x, target, reduction, lambda error: error * error)


def _mse_backward(result: View, _: Allocate, *given: Any) -> list[Node]:
    return _loss_backward(result, *given, slope=lambda error: error * 2.0)


def _smooth_l1(
    result: View, _: Allocate, x: View, target: View, reduction: int = _MEAN, beta: float = 1.0
) -> list[Node]:
    def build(error: Expression) -> Expression:
        size = make("abs", error)
        return _if_greater(beta, size, size * 0.5 * size / beta, size - 0.5 * beta)

    _require(beta > 0)
    return _loss(result, x, target, reduction, build)


def _smooth_l1_backward(result: View, _: Allocate, *given: Any) -> list[Node]:
    _require((beta := given[-1]) > 0)
    return _loss_backward(result, *given[:-1], slope=lambda error: _clamp(error / beta, -1, 1))


def _by_rows(build: Callable[..., Expression], count: int) -> Callable[..., list[Node]]:
    """For an operator that takes so many tensors, and then a dimension."""

    def lower(result: View, _: Allocate, *args: Any) -> list[Node]:
        rank = len(result.shape)
        _require(rank and args[count] % rank == rank - 1 and result.shape[-1] <= _LONGEST_ROW)
        return [_pointwise(result, build, *args[:count])]

    return lower


def _softmax(x: Expression) -> Expression:
    weights = make("exp", x - make("row_max", x))
    return weights / make("row_sum", weights)


def _log_softmax(x: Expression) -> Expression:
    shifted = x - make("row_max", x)
    return shifted - make("log", make("row_sum", make("exp", shifted)))


def _cat(result: View, _: Allocate, parts: list[View], dim: int = 0) -> list[Node]:
    nodes: list[Node] = []
    start = 0
    for part in (each for each in parts if each.numel):
        nodes.append(copy(result.narrowed(dim, start, part.shape[dim]), part))
        start += part.shape[dim]
    return nodes


def _stack(result: View, _: Allocate, parts: list[View], dim: int = 0) -> list[Node]:
    return [copy(result.selected(dim, place), part) for place, part in enumerate(parts)]


def _select_backward(
    result: View, _: Allocate, grad: View, sizes: Sizes, dim: int, index: int
) -> list[Node]:
    return [_fill(result, 0.0), copy(result.selected(dim, index % sizes[dim]), grad)]


def _slice_backward(
    result: View, _: Allocate, grad: View, sizes: Sizes, dim: int, *bounds: int
) -> list[Node]:
    taken = range(sizes[dim])[slice(*bounds)]
    part = result.narrowed(dim, taken.start, len(taken), taken.step)
    return [_fill(result, 0.0), copy(part, grad)]


def _mm(
    result: View, allocate: Allocate, left: View, right: View, bias: View | None = None
) -> list[Node]:
    views = result, left, right, bias or result
    _require(all(each.dtype is torch.float32 and each.numel for each in views))
    _require(result.is_contiguous and all(each.buffer != result.buffer for each in views[1:3]))
    nodes: list[Node] = []

    def factor(matrix: View) -> View:
        (rows, columns), (down, across) = matrix.shape, matrix.strides
        if matrix.is_contiguous or (across == 1 and down >= columns):
            return matrix._replace(strides=(down if rows > 1 else columns, 1))
        if down == 1 and across >= rows:
            return matrix
        nodes.append(copy(own := allocate(matrix.shape), matrix))
        return own

    factors = factor(left), factor(right)
    return [*nodes, Matmul(result, *factors, bias)]


def _addmm(
    result: View, allocate: Allocate, bias: View, *factors: View, **scales: Any
) -> list[Node]:
    _require({*scales.values()} <= {1} and bias.shape == result.shape[1:] and bias.is_contiguous)
    return _mm(result, allocate, factors[0], factors[1], bias)


# These take the result and a way to allocate first.
OTHERS: dict[str, Callable[..., list[Node]]] = {
    "sum": functools.partial(_reduction, False),
    "mean": functools.partial(_reduction, True),
    "mse_loss": _mse,
    "mse_loss_backward": _mse_backward,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "_softmax": _by_rows(_softmax, 1),
    "_log_softmax": _by_rows(_log_softmax, 1),
    "_softmax_backward_data": _by_rows(lambda g, y: y * (g - make("row_sum", g * y)), 2),
    "_log_softmax_backward_data": _by_rows(lambda g, y: g - make("exp", y) * make("row_sum", g), 2),
    "cat": _cat,
    "stack": _stack,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "mm": _mm,
    "addmm": _addmm,
}
