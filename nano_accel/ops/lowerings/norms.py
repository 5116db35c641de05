"""Layer norm, and batch norm in training."""

from __future__ import annotations

from typing import Any

from nano_accel.ir.expression import Expression, make
from nano_accel.ir.nodes import View
from nano_accel.ops.lowerings.builder import Builder, lowers, require, same


def _affine(x: Expression, mean: Expression, scale: Expression, weight: Any, bias: Any) -> Any:
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _inverse_root(variance: Expression, eps: float) -> Expression:
    return 1 / make("sqrt", variance + eps)


def _squared(x: Expression, mean: Expression) -> Expression:
    return (x - mean) * (x - mean)


def _weighted(grad: Expression, x: Expression, mean: Expression, scale: Expression) -> Expression:
    return grad * ((x - mean) * scale)


@lowers("native_layer_norm")
def _layer_norm(b: Builder, x: View, shape: list[int], weight: Any, bias: Any, eps: float) -> None:
    def inverse(x: Expression, mean: Expression) -> Expression:
        return _inverse_root(make("row_mean", _squared(x, mean), low=shape[0]), eps)

    require(len(shape) == 1)
    y, mean, scale = b.results
    b.by_rows(mean, lambda x: make("row_mean", x, low=shape[0]), x)
    b.by_rows(scale, inverse, x, mean)
    b.map(y, _affine, x, mean, scale, weight, bias)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    b: Builder, grad: View, x: View, shape: list[int], mean: View, scale: View, weight: Any, *_: Any
) -> None:
    def of_input(x: Expression, grad: Expression, mean: Any, scale: Any, weight: Any) -> Expression:
        grad, normal = grad if weight is None else grad * weight, (x - mean) * scale
        shift, slope = (make("row_mean", each, low=shape[0]) for each in (grad, grad * normal))
        return (grad - shift - normal * slope) * scale

    require(len(shape) == 1)
    (of_x, of_weight, of_bias), rows = b.results, range(len(x.shape) - 1)
    if of_x:
        b.by_rows(of_x, of_input, x, grad, mean, scale, weight)
    if of_weight:
        b.sum(of_weight, x.shape, rows, _weighted, grad, x, mean, scale)
    if of_bias:
        b.sum(of_bias, x.shape, rows, same, grad)


def _by_channel(x: View, *vectors: View | None) -> list[View | None]:
    return [each and each.unsqueezed(1, len(x.shape) - 2) for each in vectors]


def _across_channels(x: View) -> tuple[Any, ...]:
    return x.shape, (0, *range(2, len(x.shape)))


@lowers("native_batch_norm")
def _batch_norm(b: Builder, x: View, weight: Any, bias: Any, *others: Any) -> None:
    running_mean, running_variance, is_training, momentum, eps = others
    require(is_training and eps > 0 and x.numel > x.shape[1] > 0)
    (y, mean, scale), count = b.results, x.numel // x.shape[1]
    b.mean(mean, *_across_channels(x), same, x)
    squares = b.sum(b.new(mean.shape), *_across_channels(x), _squared, x, *_by_channel(x, mean))
    b.map(scale, lambda squares: _inverse_root(squares / count, eps), squares)
    b.map(y, _affine, x, *_by_channel(x, mean, scale, weight, bias))
    for running, total, share in ((running_mean, mean, 1), (running_variance, squares, count - 1)):
        if running:
            given = running, total, momentum / share, 1 - momentum
            b.map(running, lambda old, new, gain, decay: new * gain + old * decay, *given)


@lowers("native_batch_norm_backward")
def _batch_norm_backward(b: Builder, grad: View, x: View, weight: Any, *others: Any) -> None:
    def of_input(grad: Expression, x: Expression, *vectors: Any) -> Expression:
        mean, scale, weight, slope, shift = vectors
        found = (grad - shift / count - (x - mean) * (scale * slope / count)) * scale
        return found if weight is None else found * weight

    _, _, mean, scale, is_training, _, _ = others
    require(is_training and x.numel)
    (of_x, slope, shift), count = b.results, x.numel // x.shape[1]
    given = grad, x, *_by_channel(x, mean, scale)
    slope = b.sum(slope or b.new(mean.shape), *_across_channels(x), _weighted, *given)
    shift = b.sum(shift or b.new(mean.shape), *_across_channels(x), same, grad)
    if of_x:
        b.map(of_x, of_input, *given, *_by_channel(x, weight, slope, shift))
