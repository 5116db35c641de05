"""Sharding rules for views and copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split.operation import Axis
from nano_accel.distributed.split.rules.site import Rule, Site, dims_of
from nano_accel.graph.rules.signature import spelled


def _reshape(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis] | None:
    if site.result.dtype is not input.dtype:
        return None
    site.kind = "reshape"
    site.call_instead(torch.reshape, input)
    return []


def _expand(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis]:
    site.kind = "expand"
    site.call_instead(Tensor.expand, input)
    return site.aligned(input)


def _copy(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis]:
    site.kind = "copy"
    if len(site.tensors) > 1:  # the other gives only its dtype
        site.call_instead(Tensor.to, input, site.result.dtype)
    return site.aligned(input)


def _strided(site: Site, input: Tensor, *_: Any, but: int | None = None, **__: Any) -> Any:
    """On a contiguous tensor, a dimension that is left alone keeps its length and its stride."""
    if len(site.tensors) > 1:
        return None
    probe = torch.empty(input.shape, device="cpu")
    kwargs = {name: value for name, value in site.kwargs.items() if name != "input"}
    window = site.function(probe, *site.args[1:], **kwargs)
    window = window if isinstance(window, Tensor) else window[0]
    found = {each: dim for dim, each in enumerate(zip(window.shape, window.stride(), strict=True))}
    own = enumerate(zip(probe.shape, probe.stride(), strict=True))
    return [site.axis({input: d}, found[each]) for d, each in own if each in found and d != but]


def _index(site: Site, input: Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    is_view = all(each is None or each is ... or type(each) in (int, slice) for each in parts)
    return _strided(site, input) if is_view else None


def _narrow(site: Site, input: Tensor, dim: int = 0, *_: Any, **__: Any) -> Any:
    return _strided(site, input, but=dim % input.dim()) if len(site.outputs) <= 64 else None


def _split(site: Site, input: Tensor, parts: Any = None, dim: int = 0, **_: Any) -> Any:
    return _narrow(site, input, dim)


def _cat(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> list[Axis] | None:
    # An empty vector may stand beside any shape, as in a cache that holds nothing yet.
    parts = [each for each in tensors if each.shape != (0,) or each.requires_grad]
    site.call_instead(torch.cat, parts, dim)
    return site.aligned(but=[dim]) if torch.cat(parts, dim).dtype is site.result.dtype else None


def _stack(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> list[Axis]:
    dim %= site.result.dim()
    return [site.axis(dict.fromkeys(tensors, d), d + (d >= dim)) for d in range(tensors[0].dim())]


def _repeat(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis]:
    return site.aligned(input)  # a dimension that has grown is no axis of it


def _interleave(site: Site, input: Tensor, repeats: Any, dim: int) -> list[Axis] | None:
    return site.aligned(input, but=[dim]) if type(repeats) is int else None


def _flip(site: Site, input: Tensor, *dims: Any, **kwargs: Any) -> list[Axis]:
    given = kwargs.get("dims", dims[0] if len(dims) == 1 else dims)
    return site.aligned(input, but=dims_of(given, input.dim()))


def _roll(site: Site, input: Tensor, shifts: Any, dims: Any = None) -> list[Axis]:
    return site.aligned(input, but=dims_of(dims, input.dim()))


def _pad(site: Site, input: Tensor, pad: Sequence[int], *_: Any, **__: Any) -> list[Axis]:
    site.ask_for_strides(len(pad) // 2)
    return site.aligned(input, but=range(-(len(pad) // 2), 0))


def _triangle(site: Site, input: Tensor, diagonal: int = 0) -> list[Axis]:
    return site.aligned(input, but=[-1, -2])


_METHODS = torch, Tensor
_BY_RULE: dict[Rule, list[Any]] = {
    _reshape: spelled(
        "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", _METHODS
    ),
    _expand: spelled("expand expand_as broadcast_to", _METHODS),
    _copy: spelled("contiguous clone detach to type_as float double bfloat16 half cpu", _METHODS),
    _strided: [
        *spelled("transpose swapaxes t permute movedim", _METHODS),
        *(getattr(Tensor, name).__get__ for name in ("T", "mT")),
    ],
    _index: [Tensor.__getitem__],
    _narrow: spelled("narrow select unbind", _METHODS),
    _split: spelled("split chunk", _METHODS),
    _cat: spelled("cat concat", [torch]),
    _stack: [torch.stack],
    _repeat: [Tensor.repeat],
    _interleave: spelled("repeat_interleave", _METHODS),
    _flip: spelled("flip", _METHODS),
    _roll: spelled("roll", _METHODS),
    _pad: [torch.nn.functional.pad],
    _triangle: spelled("tril triu", _METHODS),
}
RULES = {function: rule for rule, functions in _BY_RULE.items() for function in functions}
