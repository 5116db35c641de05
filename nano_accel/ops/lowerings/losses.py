"""Losses, and their gradients."""

from __future__ import annotations

from typing import Any

from nano_accel.ir.expression import Expression, make
from nano_accel.ir.nodes import View
from nano_accel.ops.lowerings import indexing
from nano_accel.ops.lowerings.builder import Build, Builder, lowers, require, same
from nano_accel.ops.lowerings.pointwise import clamp, if_greater

_NONE, _MEAN = 0, 1  # as ATen numbers a loss's reductions


def _loss(b: Builder, build: Build, x: View, target: View, reduction: int) -> None:
    require(x.shape == target.shape)
    if reduction == _NONE:
        b.map(b.result, build, x, target)
    else:
        reduce = b.mean if reduction == _MEAN else b.sum
        reduce(b.result, x.shape, range(len(x.shape)), build, x, target)


def _backward(b: Builder, slope: Build, grad: View, x: View, target: View, reduction: int) -> None:
    share = 1 / max(x.numel, 1) if reduction == _MEAN else 1
    b.map(b.result, lambda g, x, y: slope(x, y) * share * g, grad, x, target)


@lowers("mse_loss")
def _mse(b: Builder, x: View, target: View, reduction: int = _MEAN) -> None:
    _loss(b, lambda x, y: (x - y) * (x - y), x, target, reduction)


@lowers("mse_loss_backward")
def _mse_backward(b: Builder, *given: Any) -> None:
    _backward(b, lambda x, y: (x - y) * 2.0, *given)


def _smooth(error: Expression, beta: float) -> Expression:
    require(beta > 0)
    size = make("abs", error)
    return if_greater(beta, size, size * 0.5 * size / beta, size - 0.5 * beta)


@lowers("smooth_l1_loss")
def _smooth_l1(b: Builder, x: View, target: View, reduction: int = _MEAN, beta: float = 1) -> None:
    _loss(b, lambda x, y: _smooth(x - y, beta), x, target, reduction)


@lowers("smooth_l1_loss_backward")
def _smooth_l1_backward(b: Builder, *given: Any) -> None:
    require((beta := given[-1]) > 0)
    _backward(b, lambda x, y: clamp((x - y) / beta, -1, 1), *given[:-1])


@lowers("huber_loss")
def _huber(b: Builder, x: View, target: View, reduction: int = _MEAN, delta: float = 1) -> None:
    _loss(b, lambda x, y: _smooth(x - y, delta) * delta, x, target, reduction)


@lowers("huber_loss_backward")
def _huber_backward(b: Builder, *given: Any) -> None:
    _backward(b, lambda x, y: clamp(x - y, -given[-1], given[-1]), *given[:-1])


@lowers("binary_cross_entropy_with_logits")
def _binary_with_logits(
    b: Builder, x: View, y: View, weight: Any = None, positive: Any = None, reduction: int = _MEAN
) -> None:
    def build(x: Expression, y: Expression) -> Expression:
        tail = make("log1p", make("exp", -make("abs", x)))
        return (1.0 - y) * x - (clamp(x, None, 0.0) - tail)

    require(weight is None and positive is None)
    _loss(b, build, x, y, reduction)


@lowers("binary_cross_entropy_backward")
def _binary_backward(
    b: Builder, grad: View, x: View, y: View, weight: Any = None, reduction: int = _MEAN
) -> None:
    """Forward stays PyTorch's, which checks that the values are probabilities."""
    require(weight is None and x.shape == y.shape)
    _backward(b, lambda x, y: (x - y) / clamp((1.0 - x) * x, 1e-12), grad, x, y, reduction)


def _picked(b: Builder, matrix: View, target: View, ignored: int) -> View:
    """A column, with each row's value at its target."""
    column = b.new((*target.shape, 1))
    indexing.gather(b, column, matrix, 1, target.unsqueezed(1), ignored=ignored)
    return column


def _weights(b: Builder, x: View, target: View, weight: View | None, ignored: int) -> View:
    require(len(x.shape) == 2)
    return _picked(b, (weight or b.copy(b.new(()), 1.0)).expanded(x.shape), target, ignored)


@lowers("nll_loss_forward")
def _nll(b: Builder, x: View, target: View, weight: Any, reduction: int, ignored: int) -> None:
    (loss, total), weights = b.results, _weights(b, x, target, weight, ignored)
    given = lambda x, weight: 0.0 - x * weight, _picked(b, x, target, ignored), weights
    if reduction == _NONE:
        b.map(loss.unsqueezed(1), *given)
        b.copy(total, 0.0)
        return
    b.sum(loss, weights.shape, (0, 1), *given)
    b.sum(total, weights.shape, (0, 1), same, weights)
    if reduction == _MEAN:
        b.map(loss, lambda loss, total: loss / total, loss, total)


@lowers("nll_loss_backward")
def _nll_backward(b: Builder, grad: View, x: View, target: View, *others: Any) -> None:
    weight, reduction, ignored, total = others
    weights = _weights(b, x, target, weight, ignored)
    grad = grad.unsqueezed(1) if reduction == _NONE else grad
    count = total if reduction == _MEAN else 1.0
    b.map(weights, lambda weight, grad, count: weight * -(grad / count), weights, grad, count)
    indexing.scatter(b, b.copy(b.result, 0.0), 1, target.unsqueezed(1), weights, ignored=ignored)
