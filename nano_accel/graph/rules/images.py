"""Convolutions, and the layers between them. Inside the graph their channels may lie last."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call
from nano_accel.graph.rules import signature
from nano_accel.graph.rules.signature import Rule, Signature, Site, are_floats, result, spelled
from nano_accel.ops import fused_norm, pooling

_FEWEST_MACS = 1 << 22
_FEWEST_VALUES = 1 << 15
_NHWC = 0, 2, 3, 1
_POOLING: dict[Any, Any] = {
    F.max_pool2d: pooling.candidates,
    F.avg_pool2d: pooling.average_candidates,
}


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """The layout that PyTorch takes a tensor to have: none for contiguous. It raises if unsure."""
    strides = tensor.stride()
    if tensor.dim() < 4 or [*strides] == sorted(strides, reverse=True):
        return ()
    if tensor.shape[1] > 1 and strides[1] > min(strides[2:]):
        return ()
    if tensor.dim() > 4 or not tensor.is_contiguous(memory_format=torch.channels_last):
        raise ValueError("it may be either")
    return _NHWC


def _pair(value: Any, rank: int, filler: int) -> tuple[int, ...]:
    """For two dimensions. A 1-D convolution has one row."""
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return (filler,) * (2 - rank) + sizes * (rank // len(sizes))


def _convolution(
    site: Site, input: Tensor, weight: Tensor, bias: Any = None, *_: Any, **__: Any
) -> Any:
    name, rank = site.function.__name__, int(site.function.__name__[-2])
    if not {"convolution", "channels_last"} <= {*site.passes} or input.dim() != rank + 2:
        return None
    if not are_floats(input, weight, bias):
        return None
    names = ["stride", "padding", "dilation", "groups"]
    if "transpose" in name:
        names[2:] = "output_padding", "groups", "dilation"
    given = dict(zip(names, site.args[3:], strict=False)) | site.kwargs
    settings: dict[str, Any] = {"groups": given.get("groups", 1)}
    for each in set(names) - {"groups"}:
        filler = int("padding" not in each)
        value = given.get(each, filler)
        settings[each] = value if isinstance(value, str) else _pair(value, rank, filler)
    outputs = weight.shape[1] * settings["groups"] if "transpose" in name else len(weight)
    inputs = len(weight) if "transpose" in name else weight.shape[1] * settings["groups"]
    if input.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return None
    found = signature.other(site, order_of(input) or order_of(weight))
    call = found.call
    call.kind, call.options = (
        "convolution",
        {"settings": settings, "transposed": "transpose" in name},
    )
    found.starts = call.output.numel // outputs * weight.numel() >= _FEWEST_MACS
    return found


def _image_function(site: Site, input: Tensor, *_: Any, **kwargs: Any) -> Signature | None:
    if not are_floats(input) or len(site.tensors) > 1 or kwargs.get("return_indices"):
        return None
    found = signature.other(site, order_of(input))
    call, dims = found.call, tuple(range(2, input.dim()))
    is_global = (
        len(dims) == call.name.count("2d") + 1 and call.output.numel == input.shape[:2].numel()
    )
    if site.function in _POOLING:
        options = site.args[1:]
        call.kind = "pooling"
        call.options["candidates"] = lambda x: _POOLING[site.function](x, *options, **kwargs)
    elif "adaptive_avg" in call.name and is_global:  # the gradient of a sum is never written out
        count = input.shape[2:].numel()
        call.plain = lambda x: x.sum(dims, True) / count
    return found


def _pad(site: Site, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    found = _image_function(site, input)
    if found and mode == "constant" and not any(pad):
        found.call.kind, found.call.plain = "copy", Tensor.clone
    elif found and mode == "constant" and not value and min(pad) >= 0:
        found.call.kind, found.call.options = "pad", {"margins": tuple(pad)}
    return found


def _norm(site: Site, x: Tensor, given: dict[str, Any], **settings: Any) -> Signature | None:
    """`given` has the tensors that hold a value for each channel."""
    name, by_channel = site.function.__name__, {n: t for n, t in given.items() if t is not None}
    if not {name, "channels_last"} <= {*site.passes} or not are_floats(x, *by_channel.values()):
        return None
    if not 2 <= x.dim() <= 4 or settings["eps"] <= 0 or x.numel() == x.shape[1]:
        return None
    if any((t.shape, t.stride()) != (x.shape[1:2], (1,)) for t in by_channel.values()):
        return None
    if not (x.is_contiguous() or order_of(x)) or (x.is_contiguous() and order_of(x)):
        return None
    places: dict[str, Any] = dict.fromkeys(given) | {
        name: place for place, name in enumerate(by_channel, 1)
    }
    function, options = site.function, {"places": places, "settings": settings}

    def plain(x: Tensor, *others: Tensor) -> Tensor:
        if fused_norm.local.batch and settings.get("training"):
            raise RuntimeError("only the fused BatchNorm takes statistics over a larger batch")
        # PyTorch's NHWC kernels round too much.
        named = dict.fromkeys(given) | dict(zip(by_channel, others, strict=True))
        return function(x.contiguous(), **named, **settings)

    operands = [x, *by_channel.values()]
    call = Call("norm", name, result(x.shape, *operands, order=order_of(x)), plain, options)
    statistics = [places[n] for n in by_channel if n.startswith("running")]
    call.writes = statistics * bool(settings.get("training"))
    if call.output.requires_grad:
        call.saves = [0, *(places[n] for n in by_channel if n != "bias")]
    return site.signature(call, operands, starts=x.numel() >= _FEWEST_VALUES and x.stride(1) == 1)


def _batch_norm(
    site: Site,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Signature | None:
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1 or not (training or running) or any(t.requires_grad for t in running):
        return None
    given = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    return _norm(
        site, input, given, training=bool(training), momentum=float(momentum), eps=float(eps)
    )


def _group_norm(
    site: Site,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Signature | None:
    if type(num_groups) is not int or num_groups < 1 or input.shape[1] % num_groups:
        return None
    given = {"weight": weight, "bias": bias}
    return _norm(site, input, given, num_groups=num_groups, eps=float(eps))


RULES: dict[object, Rule] = {
    **dict.fromkeys(spelled("conv1d conv2d conv_transpose1d conv_transpose2d", [F]), _convolution),
    **dict.fromkeys(
        spelled(
            "max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d "
            "adaptive_max_pool2d interpolate",
            [F],
        ),
        _image_function,
    ),
    F.pad: _pad,
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
}
