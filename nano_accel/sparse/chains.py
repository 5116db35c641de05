"""Traces a layer's neurons to the layers that read them, through per-channel operators."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from torch import nn

from nano_accel.sparse.dataflow import Call, Dataflow

LAYERS = frozenset(
    {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
)
_ELEMENTWISE = re.compile(
    r"_*(relu6?|leaky_relu|rrelu|[cgs]?elu|silu|mish|(hard|log_?)?sigmoid|(hard)?tanh|hardswish"
    r"|softplus|softsign|(hard|soft|tanh)shrink|threshold|(feature_)?(alpha_)?dropout(\dd)?"
    r"|abs|neg|sin|cos|exp|square|clamp|clip|[ir]?(add|sub|mul|div|truediv|pow)"
    r"|contiguous|clone|detach|float|double|to)_*"
)
_POOLING = re.compile(r"(?:adaptive_)?(?:max|avg|lp)_pool(\d)d")
_RESHAPING = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_PER_CHANNEL = ("batch_norm", "instance_norm", "prelu")


class Blocked(Exception):
    """Why a layer must stay whole."""


class Stop(NamedTuple):
    """A module that reads the neurons, each as `repeat` neighbouring inputs."""

    module: nn.Module
    call: Call
    repeat: int


class Chains:
    def __init__(self, model: nn.Module, flow: Dataflow) -> None:
        self._flow = flow
        # As they were in the recorded call: each cut gives modules new tensors.
        self._owners = {id(t): m for m in model.modules() for t in own_tensors(m).values()}
        self.calls = {
            module: flow.uses[id(module.weight)]
            for module in model.modules()
            if "weight" in own_tensors(module)
        }

    def follow(self, layer: nn.Module) -> list[Stop]:
        calls = self.calls[layer]
        if not calls or calls[0].name not in LAYERS or self._owner(calls[0]) is not layer:
            raise Blocked("it is not called as a Linear or Conv layer of its own")
        return self._after(calls[0], channel_dim(calls[0]), 1)

    def _after(self, source: Call, dim: int, repeat: int) -> list[Stop]:
        if source.is_output:
            raise Blocked("its neurons are outputs of the model")
        assert source.shape is not None
        stops, shape = [], source.shape
        for call in source.readers:
            if call.name in LAYERS or call.name in _PER_CHANNEL:
                if dim != (channel_dim(call) if call.name in LAYERS else 1):
                    raise Blocked(f"{call.name} reads its output along another dimension")
                if len(call.inputs) > 1:
                    stops.append(Stop(self._owner(call), call, repeat))
                if call.name in _PER_CHANNEL:
                    stops += self._after(call, dim, repeat)
            elif len(call.inputs) > 1 or call.shape is None:
                raise Blocked(f"its output goes into {call.name.strip('_')}, with other values")
            else:
                stops += self._after(call, *_moved(call, shape, dim, repeat))
        return stops

    def _owner(self, call: Call) -> nn.Module:
        """The module whose tensors `call` uses, if nothing else does and they can be cut."""
        module = self._owners.get(id(call.inputs[1]))
        is_foreign = any(self._owners.get(id(tensor)) is not module for tensor in call.inputs[1:])
        known = module is not None and (
            isinstance(module, nn.Linear | nn.PReLU)
            or hasattr(module, "num_features" if call.name in _PER_CHANNEL else "out_channels")
        )
        if module is None or not known or is_foreign:
            raise Blocked(f"the {call.name} on its way is not a plain PyTorch layer")
        if any(self._flow.uses[id(tensor)] != [call] for tensor in call.inputs[1:]):
            raise Blocked(f"a {type(module).__name__} on its way is tied or called twice")
        if getattr(module, "groups", 1) != 1:
            raise Blocked("a convolution on its way has groups")
        return module


def own_tensors(module: nn.Module) -> dict[str, nn.Parameter]:
    found = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return dict(found)  # type: ignore[arg-type]


def channel_dim(call: Call) -> int:
    assert call.shape is not None
    return len(call.shape) - 1 - (0 if call.name == "linear" else int(call.name[-2]))


def _moved(call: Call, shape: tuple[int, ...], dim: int, repeat: int) -> tuple[int, int]:
    """Where the neurons are in the result of `call`."""
    assert call.shape is not None
    new, name = tuple(call.shape), call.name
    pooled = _POOLING.fullmatch(name)
    if _ELEMENTWISE.fullmatch(name) or (pooled and dim < len(shape) - int(pooled[1])):
        return dim, repeat
    if name == "pad" and dim < len(shape) - len(call.argument(1, "pad")) // 2:
        return dim, repeat
    if name == "interpolate" and dim == 1:
        return dim, repeat
    if name in ("mean", "sum", "amax") and (over := call.argument(1, "dim")) is not None:
        over = [d % len(shape) for d in (over if isinstance(over, (list, tuple)) else [over])]
        if over and dim not in over:
            return dim - (len(new) < len(shape)) * sum(d < dim for d in over), repeat
    if name in ("permute", "transpose"):
        order = [d for each in call.args[1:] for d in (each if hasattr(each, "index") else [each])]
        order = [d % len(shape) for d in order]
        if name == "permute" and order:
            return order.index(dim), repeat
        if len(order) == 2:
            return sum(order) - dim if dim in order else dim, repeat
    if name in _RESHAPING:
        for place, size in enumerate(new):
            if math.prod(new[:place]) == math.prod(shape[:dim]) and size % shape[dim] == 0:
                return place, repeat * size // shape[dim]
    raise Blocked(f"its output goes into {name.strip('_')}, which may mix neurons")
