"""Carries the rules, which know only float32, over to autocast and to bf16 tensors.

A call's result shows the dtype that PyTorch would give. graph/rewrites/dtypes.py chooses the dtype
in which it is held until Python gets it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.nodes import PRODUCTS, Call, Meta
from nano_accel.graph.rules.signature import SAME, Signature, Site
from nano_accel.ir.expression import load, make
from nano_accel.system import pytree

# Among the passes, under `precision="bf16"`. The plain call is then the one in float32.
OUR_AUTOCAST = "our autocast"
# And under "auto", where the values that stay inside a graph may be rounded.
AUTO = "auto"
# And where convolutions have measured faster on images that are held in bf16.
BF16_IMAGES = "bf16 images"
_LARGEST = torch.finfo(torch.bfloat16).max
# By the kind of call: the dtype of its result, or None if PyTorch refuses it.
_dtypes: dict[Any, torch.dtype | None] = {}


def applies(site: Site) -> bool:
    dtypes = *(each.dtype for each in site.tensors), *site.args, *site.kwargs.values()
    names_it = site.function is Tensor.bfloat16 or any(each is torch.bfloat16 for each in dtypes)
    return names_it or torch.is_autocast_enabled("cpu")


def by_rule(rule: Callable[..., Any], site: Site) -> Any:
    is_cast = torch.is_autocast_enabled("cpu")
    if is_cast and torch.get_autocast_dtype("cpu") is not torch.bfloat16:
        return None
    args, kwargs = pytree.map_tensors(_widened, (site.args, site.kwargs))
    args, kwargs = (*map(_wider, args),), {name: _wider(each) for name, each in kwargs.items()}
    with torch.autocast("cpu", enabled=False):
        found = rule(Site(site.function, args, kwargs, site.passes), *args, **kwargs)
    if not found:
        return None
    first = found[0] if type(found) is list else found
    source, is_ours = site.tensors[0], OUR_AUTOCAST in site.passes
    dtype = _dtype_of(site, source.shape if found is SAME else first.call.output.shape)
    if dtype is None and is_ours and found is not SAME and not first.call.is_view:
        dtype = source.dtype if first.in_place else torch.float32  # as the retry would give
        first.is_retried = True
    if dtype not in (torch.float32, torch.bfloat16):
        return None
    if found is SAME:
        return SAME if dtype is source.dtype else _cast(source, dtype, is_cast, is_ours)
    for each in found if type(found) is list else [found]:
        call, given = each.call, [site.tensors[place].dtype for place in each.places]
        if any(given[place] is torch.bfloat16 for place in call.writes):
            return None
        call.output = call.output._replace(dtype=dtype)
        call.is_lowered = call.kind in PRODUCTS and dtype is torch.bfloat16
        if call.is_lowered and not is_ours:  # autocast saves its own copies of these
            copied = {n for n in call.saves if n >= 0 and given[n] is torch.float32}
            call.saves, call.needs = {*call.saves} - copied, {*call.needs, *copied}
    return found


def _widened(tensor: Tensor) -> Tensor:
    own = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=_wider(tensor.dtype), device="meta"
    )
    return own.requires_grad_(tensor.requires_grad)


def _wider(value: Any) -> Any:
    return torch.float32 if value is torch.bfloat16 else value


def _cast(source: Tensor, dtype: torch.dtype, is_cast: bool, is_ours: bool) -> Signature:
    meta = Meta.of(source.to(dtype))
    if dtype is torch.float32:
        call = Call("widen", "float", meta, Tensor.clone, {"is_plainly_same": is_ours})
        return Signature(call, [0])
    rounded = functools.partial(make, "round_to_bf16")
    options = {"build": rounded, "form": rounded(load(0)), "follows_autocast": is_cast}
    call = Call("pointwise", "bfloat16", meta, lambda x: x.bfloat16().float(), options)
    return Signature(call, [0])


def _dtype_of(site: Site, shape: tuple[int, ...]) -> torch.dtype | None:
    """Autocast passes over the meta device, so each kind of call is made once, on zeros."""
    options = (*site.args, *site.kwargs.values())
    kinds = [(each.dtype, each.dim()) for each in site.tensors]
    key = site.function, torch.is_autocast_enabled("cpu"), *kinds, *map(_kind_of, options)
    if (key := (*key, *site.kwargs)) not in _dtypes:
        _dtypes[key] = _tried(site, shape)
    return _dtypes[key]


def _kind_of(option: Any) -> Any:
    if type(option) in (int, float):
        return type(option), abs(option) > _LARGEST, option == 0
    return option if isinstance(option, (str, bool, torch.dtype)) else type(option)


def _tried(site: Site, shape: tuple[int, ...]) -> torch.dtype | None:
    def zeros(like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu")

    generator = torch.get_rng_state()
    try:
        with torch.no_grad():
            args, kwargs = pytree.map_tensors(zeros, (site.args, site.kwargs))
            output = next(iter(pytree.tensors(site.function(*args, **kwargs))))
    except Exception:
        return None
    finally:
        torch.set_rng_state(generator)
    return output.dtype if output.shape == shape else None
