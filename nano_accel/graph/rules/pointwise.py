"""Pointwise operations and reductions along rows, each with its expression for a fused program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import OUTPUT, Call, Meta
from nano_accel.graph.rules import given_masks, kinks, signature
from nano_accel.graph.rules.miniatures import asked
from nano_accel.graph.rules.signature import SAME, Rule, Signature, Site, are_floats, spelled
from nano_accel.ir.expression import Expression, leaky, load, make, where
from nano_accel.ops import dropout

# Below this many values, a fused kernel's call costs more than it saves.
_FEWEST_VALUES = 1 << 14
# A row must fit the second cache several times.
_LONGEST_ROW = 1 << 14
_LOADABLE = torch.float32, torch.bool, torch.uint8


def is_large(meta: Meta) -> bool:
    return meta.numel >= _FEWEST_VALUES


def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Expression:
    return make("open_clamp", input, low=min_val, high=max_val)


def _clamp(operation: str, input: Any, min: Any = None, max: Any = None) -> Expression:
    low, high = (math.nan if each is None else each for each in (min, max))
    return make(operation, input, low=low, high=high)


def _ramp(input: Any) -> Expression:
    """From 0 to 6. It is clamped first, since the sum would round a value onto a kink."""
    return _hardtanh(input, -3, 3) + 3.0


def _gelu(input: Any, approximate: str = "none") -> Expression:
    if approximate == "none":
        return make("gelu", input)
    inner = input * (input * input * 0.044715 + 1.0) * math.sqrt(2 / math.pi)
    return input * 0.5 * (make("tanh", inner) + 1.0)


def _power(input: Any, exponent: Any) -> Expression:
    root = make("sqrt", input)
    known = {2: input * input, 3: input * input * input, 0.5: root, -0.5: 1 / root, -1: 1 / input}
    return known[exponent]


# Each takes the function's arguments, with expressions for tensors. None leaves it unfused. A
# function with kinks has a list, of which the first is taken that PyTorch agrees with.
_EXPRESSIONS: dict[str, Any] = {
    # With an `alpha` they are left to PyTorch, whose kernels differ on how often that rounds.
    "add __radd__ __iadd__": lambda input, other: input + other,
    "sub __isub__": lambda input, other: input - other,
    "rsub __rsub__": lambda input, other: other - input,
    "mul __rmul__ __imul__": lambda input, other: input * other,
    "div true_divide __truediv__ __itruediv__": lambda input, other: input / other,
    "__rtruediv__": lambda input, other: (1 / input) * other,  # as PyTorch has it
    "neg __neg__": lambda input: -input,
    "pow __pow__": _power,
    "square": lambda input: input * input,
    "rsqrt": lambda input: 1 / make("sqrt", input),
    "reciprocal": lambda input: 1 / input,
    **{n: functools.partial(make, n) for n in ("sqrt", "exp", "tanh", "sigmoid", "erf")},
    "gelu": _gelu,
    "silu": lambda input: make("silu", input),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "abs": [lambda input: make("abs", input)],
    "relu": [lambda input: make("relu", input, high=math.inf)],
    "relu6": [lambda input: _hardtanh(input, 0, 6)],
    "hardtanh": [_hardtanh],
    "clamp clip": [functools.partial(_clamp, each) for each in ("clamp", "open_clamp")],
    "leaky_relu": [lambda input, negative_slope=0.01: leaky(input, negative_slope)],
    "hardsigmoid": [lambda input: _ramp(input) / 6],
    "hardswish": [lambda input: make("hardswish", input)],
    "log log1p sin cos elu selu celu mish softplus logsigmoid maximum minimum lerp addcmul": None,
}


def _pointwise(build: Any, twin: Any, site: Site, *_: Any, **kwargs: Any) -> Signature | None:
    """`twin` is the function that gives a new tensor, if this one works in place."""
    tensors, in_place = site.tensors, twin is not None or bool(kwargs.get("inplace"))
    if "out" in kwargs or not all(each.numel() for each in tensors):
        return None
    shape = signature.broadcast(*(each.shape for each in tensors))
    meta, saves = asked(site.known(), tensors, shape)
    if in_place:
        if tensors[0].shape != shape:
            return None
        meta = meta._replace(strides=tensors[0].stride())
    plain = site.bound(twin, ["inplace"])  # it is asked too, since it may check more
    if in_place and OUTPUT not in asked(plain, tensors, shape)[1] and OUTPUT in saves:
        plain = functools.partial(_on_a_copy, site.bound())
    call = Call("other", site.function.__name__.strip("_"), meta, plain, saves=saves)
    if isinstance(build, list):
        build = kinks.agreeing(build, site)
    if build is not None and all(each.dtype in _LOADABLE for each in tensors):
        _give_expression(call, site.bound(build, ["inplace"]), len(tensors))
    starts = is_large(meta) and meta.requires_grad and call.kind == "pointwise" and not in_place
    return site.signature(call, tensors, starts=starts, in_place=in_place)


def _on_a_copy(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """For one such as `elu_`, whose backward reads its result where its twin's reads `x`."""
    return function(x.clone(), *others)


def _give_expression(call: Call, build: Callable[..., Any], count: int) -> None:
    """The option `build` takes an expression for each operand. `form` is that of loads."""
    try:
        form = build(*map(load, range(count)))
    except (TypeError, KeyError, ZeroDivisionError):
        return
    if isinstance(form, Expression):
        call.kind, call.options = "pointwise", {"build": build, "form": form}


def _dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if p == 0 or (not training and 0 <= p <= 1):
        return SAME
    if not (are_floats(input) and "dropout" in site.passes and dropout.can_draw(p)):
        return None
    like = Meta.of(torch.empty_like(input))
    if like.strides != input.stride():
        return None
    meta, _ = asked(
        lambda x: x.mul_(1) if inplace else x * torch.empty_like(x), [input], like.shape
    )
    return site.signature(
        _masking(meta, p),
        [input],
        starts=is_large(meta) and not inplace,
        in_place=inplace,
        prepare=lambda _: [dropout.kept(like.shape, like.strides, p)],
    )


def _given_dropout(site: Site, input: Tensor, kept: Tensor, p: float) -> Signature | None:
    if not (are_floats(input) and input.is_contiguous() and kept.is_contiguous()):
        return None
    call = _masking(asked(torch.mul, [input, kept], input.shape)[0], p)
    if kept.shape != input.shape:  # it drops whole channels
        del call.options["mask_scale"]
    return site.signature(call, [input, kept], starts=is_large(call.output))


def _masking(meta: Meta, p: float) -> Call:
    scale = dropout.scale_for(p)
    call = Call("other", "dropout", meta, lambda x, mask: x * (mask * scale))
    _give_expression(call, lambda x, mask: x * (mask * scale), 2)
    call.options["mask_scale"] = scale
    return call


def _prelu(site: Site, input: Tensor, weight: Tensor) -> Signature | None:
    """With a slope for each channel, it is pointwise once rewrites/slopes.py has lined those up."""
    slopes = weight.numel()
    if not are_floats(input, weight) or site.tensors[0] is not input or weight.dim() != 1:
        return None
    if input.dim() < 2 or slopes not in (1, input.shape[1]):
        return None
    found = signature.other(site, input.shape)
    _give_expression(found.call, leaky, 2)
    found.call.options["by_channel"] = slopes > 1
    found.starts = is_large(found.call.output) and found.call.output.requires_grad
    return found


def _by_rows(site: Site, found: Signature, build: Callable[..., Any]) -> Signature:
    """`build` takes the tensors."""
    call = found.call
    if site.tensors[0].shape[-1] <= _LONGEST_ROW:
        _give_expression(call, build, len(site.tensors))
        call.options["is_by_rows"] = True
    found.starts = is_large(call.output) and call.kind == "pointwise"
    return found


def _is_last(dim: Any, x: Tensor) -> bool:
    return x.dim() > 0 and dim in (-1, x.dim() - 1, (-1,), [-1], (x.dim() - 1,), [x.dim() - 1])


def _mean(x: Expression, count: int) -> Expression:
    return make("row_mean", x, low=count)


def _norm(
    site: Site,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Signature | None:
    shape, is_rms = input.shape[-1:], site.function is F.rms_norm
    if not are_floats(input, weight, bias) or tuple(normalized_shape) != shape:
        return None
    if any(each.shape != shape for each in site.tensors[1:]) or (
        is_rms and not input.is_contiguous()
    ):
        return None
    epsilon = torch.finfo(torch.float32).eps if eps is None else float(eps)

    def build(x: Expression, *affine: Expression) -> Expression:
        centred = x if is_rms else x - _mean(x, shape[0])
        variance = make("row_sum", centred * centred) / shape[0]
        y = centred * (1 / make("sqrt", variance + epsilon))
        y = y if weight is None else y * affine[0]
        return y if bias is None else y + affine[-1]

    return _by_rows(site, signature.other(site, input.shape, whole=1), build)


def _softmax(
    site: Site, input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3
) -> Any:
    if dim is None or dtype not in (None, torch.float32) or not are_floats(input):
        return None
    found = signature.other(site, input.shape)
    if not _is_last(dim, input):
        return found

    def build(x: Expression) -> Expression:
        weights = make("exp", x - make("row_max", x))
        return weights * (1 / make("row_sum", weights))

    _by_rows(site, found, build).call.options["is_softmax"] = True
    return found


def _reduction(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not are_floats(input) or dim is None:
        return None
    found = signature.other(site, site.bound()(input).shape)
    if not (keepdim and _is_last(dim, input)):
        if site.function.__name__ == "mean":  # the gradient of a sum is never written out
            count = input.numel() // found.call.output.numel
            found.call.plain = lambda x: x.sum(dim, keepdim) / count
        return found
    count = input.shape[-1] if site.function.__name__ == "mean" else 1
    return _by_rows(site, found, lambda x: _mean(x, count))


def _variance(site: Site, input: Tensor, dim: Any, *, keepdim: bool, **options: Any) -> Any:
    if not (are_floats(input) and keepdim and _is_last(dim, input)):
        return None
    count = input.shape[-1]
    free = count - options.get("correction", options.get("unbiased", 1))
    if free <= 0:
        return None

    def build(x: Expression) -> Expression:
        centred = x - _mean(x, count)
        centred -= _mean(centred, count)  # PyTorch's mean is in float64, and ours was rounded
        return _mean(centred * centred, free)

    return _by_rows(site, signature.other(site, (*input.shape[:-1], 1), whole=1), build)


def _rules() -> dict[object, Rule]:
    found: dict[object, Rule] = {torch.where: functools.partial(_pointwise, where, None)}
    for names, build in _EXPRESSIONS.items():
        for name in names.split():
            is_in_place = name.startswith("__i")
            twin = getattr(Tensor, names.split()[0]) if is_in_place else None
            found |= dict.fromkeys(spelled(name), functools.partial(_pointwise, build, twin))
            for owner in (torch, Tensor, F):
                if hasattr(owner, name + "_") and hasattr(owner, name):
                    rule = functools.partial(_pointwise, build, getattr(owner, name))
                    found[getattr(owner, name + "_")] = rule
    found |= {F.dropout: _dropout, F.layer_norm: _norm, F.rms_norm: _norm}
    found |= {given_masks.dropout: _given_dropout} | dict.fromkeys(spelled("prelu"), _prelu)
    found |= dict.fromkeys(spelled("softmax"), _softmax)
    found |= dict.fromkeys(spelled("mean sum"), _reduction)
    return found | dict.fromkeys(spelled("var"), _variance)


RULES = _rules()
