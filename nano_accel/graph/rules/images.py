"""Convolutions, and the layers between them. Inside the graph their channels may lie last."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call
from nano_accel.graph.rules import signature
from nano_accel.graph.rules.low_precision import AUTO, BF16_IMAGES
from nano_accel.graph.rules.miniatures import Known, asked
from nano_accel.graph.rules.signature import Rule, Signature, Site, are_floats, spelled
from nano_accel.ops import convolution, fused_norm, interpolation, layouts, pooling

_FEWEST_MACS = 1 << 22
_FEWEST_VALUES = 1 << 15
_POOLING: dict[Any, Any] = {
    F.max_pool2d: pooling.candidates,
    F.avg_pool2d: pooling.average_candidates,
}


def _by_side(value: Any, rank: int, filler: int) -> tuple[int, ...]:
    """For two dimensions or more. A 1-D convolution has one row."""
    return (filler,) * (2 - rank) + convolution.by_side(value, 0, rank)


def _convolution(
    site: Site, input: Tensor, weight: Tensor, bias: Any = None, *_: Any, **__: Any
) -> Any:
    name, rank = site.function.__name__, int(site.function.__name__[-2])
    if not {"convolution", "channels_last"} <= {*site.passes} or input.dim() != rank + 2:
        return None
    is_in_order = site.tensors[0] is input and site.tensors[1] is weight  # keywords may not be
    if not (are_floats(input, weight, bias) and is_in_order):
        return None
    if not convolution.is_safe_in_nhwc(*site.args, **site.kwargs):
        return None
    names = ["stride", "padding", "dilation", "groups"]
    if "transpose" in name:
        names[2:] = "output_padding", "groups", "dilation"
    given = dict(zip(names, site.args[3:], strict=False)) | site.kwargs
    settings: dict[str, Any] = {"groups": given.get("groups", 1)}
    for each in set(names) - {"groups"}:
        filler = int("padding" not in each)
        value = given.get(each, filler)
        settings[each] = value if isinstance(value, str) else _by_side(value, rank, filler)
    if rank == 3:
        window = weight.shape[2:], settings["stride"], settings["dilation"]
        settings["padding"] = convolution.zeros_by_side(settings["padding"], *window)
        if settings["padding"] is None or settings["groups"] != 1:
            return None
    outputs = weight.shape[1] * settings["groups"] if "transpose" in name else len(weight)
    inputs = len(weight) if "transpose" in name else weight.shape[1] * settings["groups"]
    if input.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return None
    shape, groups = site.bound()(*site.tensors).shape, min(settings["groups"], 2)

    def simplest(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A miniature has two channels and two pixels at most, so few settings fit it."""
        weight = weight if groups == 1 else weight[:, :1]
        return site.function(x, weight, bias, groups=groups, padding=int("transpose" not in name))

    meta, saves = asked(Known((site.function, groups), simplest), site.tensors, shape)
    macs = meta.numel // outputs * weight.numel()
    options = {"settings": settings, "transposed": "transpose" in name, "macs": macs}
    options[BF16_IMAGES] = BF16_IMAGES in site.passes
    call = Call("convolution", name, meta, site.bound(), options, saves)
    call.is_lowered = AUTO in site.passes and macs >= _FEWEST_MACS
    return site.signature(call, site.tensors, starts=macs >= _FEWEST_MACS)


def _image_function(site: Site, input: Tensor, rank: int) -> Signature | None:
    """It works on the last `rank` dimensions."""
    is_usual = are_floats(input) and len(site.tensors) == 1
    return signature.other(site, whole=rank) if is_usual else None


def _pool(site: Site, input: Tensor, *options: Any, **named: Any) -> Signature | None:
    name = site.function.__name__
    found = _image_function(site, input, rank := int(name[-2]))
    if found is None or (rank, input.dim()) == (3, 4):  # PyTorch refuses that one in NHWC
        return None
    call, dims = found.call, tuple(range(-rank, 0))
    if site.function in _POOLING:
        call.kind = "pooling"
        call.options["candidates"] = lambda x: _POOLING[site.function](x, *options, **named)
    elif "adaptive_avg" in name and call.output.shape[-rank:] == (1,) * rank:
        count = input.shape[-rank:].numel()  # the gradient of a sum is never written out
        call.plain = lambda x: x.sum(dims, True) / count
    return found


def _interpolate(site: Site, input: Tensor, *options: Any, **named: Any) -> Signature | None:
    found = _image_function(site, input, input.dim() - 2)
    return found if found and interpolation.ignores_layout(input, *options, **named) else None


def _pad(site: Site, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    found = _image_function(site, input, len(pad) // 2)
    if found and mode == "constant" and not any(pad):
        found.call.kind, found.call.plain = "copy", Tensor.clone
    elif found and mode == "constant" and not value and min(pad) >= 0:
        found.call.kind, found.call.options = "pad", {"margins": tuple(pad)}
    return found


def _norm(site: Site, x: Tensor, given: dict[str, Any], **settings: Any) -> Signature | None:
    """`given` has the tensors that hold a value for each channel."""
    name = "batch_norm" if site.function is F.batch_norm else "group_norm"
    by_channel = {each: tensor for each, tensor in given.items() if tensor is not None}
    if not {name, "channels_last"} <= {*site.passes} or not are_floats(x, *by_channel.values()):
        return None
    if not 2 <= x.dim() <= 5 or settings["eps"] <= 0 or x.numel() == x.shape[1]:
        return None
    if any((t.shape, t.stride()) != (x.shape[1:2], (1,)) for t in by_channel.values()):
        return None
    if not (
        x.is_contiguous() or x.is_contiguous(memory_format=layouts.CHANNELS_LAST[max(x.dim(), 4)])
    ):
        return None
    places: dict[str, Any] = dict.fromkeys(given) | {
        name: place for place, name in enumerate(by_channel, 1)
    }
    groups = x.shape[1] if site.function is F.instance_norm else settings.get("num_groups")
    function, options = site.function, {"places": places, "settings": settings, "groups": groups}

    def normalise(settings: dict[str, Any], x: Tensor, *others: Tensor) -> Tensor:
        named = dict.fromkeys(given) | dict(zip(by_channel, others, strict=True))
        return function(x, **named, **settings)

    def plain(x: Tensor, *others: Tensor) -> Tensor:
        named = dict.fromkeys(given) | dict(zip(by_channel, others, strict=True))
        if batch := fused_norm.local.batch_of(named["weight"]):
            return batch.normalise(x.contiguous(), **named, **settings)
        return normalise(settings, x.contiguous(), *others)  # the NHWC kernels round too much

    operands = [x, *by_channel.values()]
    # A miniature has too few channels for more groups.
    simplest = {each: 1 if each == "num_groups" else value for each, value in settings.items()}
    meta, saves = asked(functools.partial(normalise, simplest), operands, x.shape)
    call = Call("norm", name, meta, plain, options, saves)
    statistics = [places[n] for n in by_channel if n.startswith("running")]
    call.writes = statistics * bool(settings.get("training"))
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


def _instance_norm(
    site: Site,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Signature | None:
    """A GroupNorm with a group for each channel."""
    if running_mean is not None or running_var is not None or use_input_stats is not True:
        return None
    return _norm(site, input, {"weight": weight, "bias": bias}, eps=float(eps))


RULES: dict[object, Rule] = {
    **dict.fromkeys(
        spelled("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", [F]),
        _convolution,
    ),
    **dict.fromkeys(
        spelled(
            "max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d "
            "adaptive_max_pool2d max_pool3d avg_pool3d adaptive_avg_pool3d",
            [F],
        ),
        _pool,
    ),
    F.interpolate: _interpolate,
    F.pad: _pad,
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
}
