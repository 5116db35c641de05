"""Views and copies, which move values and compute none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call, Meta
from nano_accel.graph.rules import signature
from nano_accel.graph.rules.miniatures import asked
from nano_accel.graph.rules.signature import (
    SAME,
    Rule,
    Signature,
    Site,
    are_floats,
    in_range,
    spelled,
)
from nano_accel.ir.strides import contiguous_strides


def _meta_of(output: Tensor) -> Meta:
    if not are_floats(output):
        raise TypeError("it is empty, or of another dtype")
    return Meta.of(output)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _reshape(site: Site, x: Tensor, *_: Any, **__: Any) -> Any:
    """The same values in the same order."""
    output = site.function(*site.args, **site.kwargs)
    if output is x:
        return SAME
    shape, name, is_view = output.shape, site.function.__name__, _shares_memory(x, output)
    # These work in any layout, and give a dimension of one value another stride than `reshape`.
    plain = site.bound() if name.endswith("squeeze") else lambda x: x.reshape(shape)
    return site.signature(Call("reshape", name, _meta_of(output), plain, is_view=is_view), [x])


def copy(site: Site, x: Tensor, meta: Meta) -> Signature:
    return site.signature(Call("copy", site.function.__name__, meta, Tensor.clone), [x])


def _copy(site: Site, x: Tensor, *_: Any, **__: Any) -> Any:
    output = site.function(*site.args, **site.kwargs)
    return SAME if output is x else copy(site, x, _meta_of(output))


def _cast(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only one that changes nothing."""
    if not kwargs.keys() <= {"device", "dtype", "non_blocking", "other"}:
        return None
    nothing = None, torch.float32, "cpu", torch.device("cpu")
    given = [*args, *(value for name, value in kwargs.items() if name != "non_blocking")]
    is_same = (are_floats(each) if isinstance(each, Tensor) else each in nothing for each in given)
    return SAME if are_floats(x) and all(is_same) else None


def _detach(site: Site, x: Tensor) -> Signature:
    call = Call("detach", "detach", _meta_of(x.detach()), Tensor.detach, is_view=True)
    return site.signature(call, [x])


def strided(name: str, source: Meta, output: Meta, plain: Callable[[Tensor], Tensor]) -> Call:
    """The option `window` has its strides and its offset in a contiguous source."""
    window = plain(torch.empty(source.shape, device="meta"))
    options = {"window": (window.stride(), window.storage_offset())}
    return Call("strided", name, output, plain, options, is_view=True)


def _strided(site: Site, x: Tensor, *_: Any, **__: Any) -> Any:
    plain = site.bound()
    output = plain(x)
    if len(site.tensors) > 1 or not _shares_memory(x, output):
        return None
    if output is x:
        return SAME
    is_whole = (output.shape, output.stride()) == (x.shape, x.stride())
    if is_whole and site.function is Tensor.__getitem__:  # as `x[:, :n]` is of n channels
        call = Call("reshape", site.function.__name__, _meta_of(output), plain, is_view=True)
        return site.signature(call, [x])
    return site.signature(strided(site.function.__name__, Meta.of(x), _meta_of(output), plain), [x])


def _index(site: Site, x: Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if all(each is None or each is ... or type(each) in (int, slice) for each in parts):
        return _strided(site, x)
    return _gather(site, x, 0, index) if isinstance(index, Tensor) and x.is_contiguous() else None


def _expand_as(site: Site, x: Tensor, other: Tensor) -> Signature:
    plain = functools.partial(Tensor.expand, size=other.shape)
    return site.signature(strided("expand", Meta.of(x), _meta_of(plain(x)), plain), [x])


def _split(site: Site, x: Tensor, *_: Any, **__: Any) -> list[Signature] | None:
    """A call for each part. They run as one, which has a cheaper backward."""
    whole, found = site.bound(), []
    for place, output in enumerate(whole(x)):
        plain = functools.partial(lambda place, x: whole(x)[place], place)
        call = strided(f"{site.function.__name__}[{place}]", Meta.of(x), _meta_of(output), plain)
        call.options |= {"whole": whole, "place": place}
        found.append(site.signature(call, [x]))
        if place > 16:
            return None
    return found


def _cat(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> Signature | None:
    # An empty vector may stand beside any shape, as in a cache that holds nothing yet.
    parts = [each for each in tensors if each.shape != (0,) or each.requires_grad]
    rank = parts[0].dim()
    if not (are_floats(*parts) and -rank <= dim < rank):
        return None
    dim %= rank
    if len({(each.dim(), each.shape[:dim], each.shape[dim + 1 :]) for each in parts}) > 1:
        return None
    if any(each.dtype is not torch.float32 for each in tensors):
        return None
    shape = (
        *parts[0].shape[:dim],
        sum(each.shape[dim] for each in parts),
        *parts[0].shape[dim + 1 :],
    )
    meta, _ = asked(site.known(), site.tensors, shape)
    if len(parts) == 1:
        return copy(site, parts[0], meta)
    call = Call("cat", "cat", meta, lambda *parts: torch.cat(parts, dim), {"dim": dim})
    return site.signature(call, parts)


def _is_index(index: Tensor) -> bool:
    return index.dim() == 1 and index.dtype is torch.int64 and len(index) > 0


_FEWEST_GATHERED = 1 << 15
_FEWEST_WORDS = 1 << 12


def _gather(site: Site, input: Tensor, dim: int, index: Tensor) -> Signature | None:
    if dim % input.dim() or dim >= input.dim() or not (are_floats(input) and _is_index(index)):
        return None
    meta, _ = asked(site.known(), site.tensors, (len(index), *input.shape[1:]))
    count = len(input)
    call = Call("gather", "index_select", meta, lambda x, index: x.index_select(0, index))
    call.saves = [1] * meta.requires_grad
    starts = meta.numel >= _FEWEST_GATHERED and 2 <= input.dim() <= 3
    return site.signature(
        call, [input, index], starts=starts, prepare=lambda _, index: in_range(index, count)
    )


def _embedding(
    site: Site, input: Tensor, weight: Tensor, padding_idx: int | None = None, **others: Any
) -> Signature | None:
    """Only of a table that may be a head's weight too."""
    if any(others.get(name) for name in ("scale_grad_by_freq", "sparse")):
        return None
    if others.get("max_norm") is not None or input.dtype not in (torch.int64, torch.int32):
        return None
    (count, width), learns = weight.shape, signature.learns(weight)
    if not (
        learns and input.numel() and are_floats(weight) and -count <= (padding_idx or 0) < count
    ):
        return None
    shape = torch.Size((*input.shape, width))
    meta = Meta(shape, contiguous_strides(shape), weight.dtype, learns)
    call = Call("embedding", "embedding", meta, site.bound(), {"padding": padding_idx}, [0])
    starts = meta.numel >= _FEWEST_GATHERED and count >= _FEWEST_WORDS
    return site.signature(
        call, [input, weight], starts=starts, prepare=lambda index, _: in_range(index, count)
    )


def _scatter(site: Site, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """`index_add`, and a `scatter_add` whose index is one column, expanded."""
    name = site.function.__name__
    is_expanded = index.shape == source.shape and not any(index.stride()[1:])
    if not (is_expanded if name.startswith("scatter") else index.dim() == 1):
        return None
    if dim not in (0, -input.dim()) or source.shape != (len(index), *input.shape[1:]):
        return None
    if not (are_floats(input, source) and input.is_contiguous() and index.dtype is torch.int64):
        return None
    meta, count = asked(site.known(), site.tensors, input.shape)[0], len(input)

    def column(index: Tensor) -> Tensor:
        return index.as_strided(index.shape[:1], index.stride()[:1])

    def plain(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
        return base.index_add(0, column(index), source)

    call = Call("scatter", name, meta, plain, {"column": column}, [1] * source.requires_grad)
    return site.signature(
        call,
        [input, index, source],
        in_place=name.endswith("_"),
        prepare=lambda _, index, __: in_range(column(index), count),
    )


def _scatter_add(site: Site, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return _scatter(site, input, dim, index, src)


_METHODS = torch, Tensor
_BY_RULE: dict[Rule, list[Any]] = {
    _reshape: spelled(
        "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", _METHODS
    ),
    _copy: spelled("contiguous clone", _METHODS),
    _cast: spelled("to float bfloat16 cpu type_as", [Tensor]),
    _detach: spelled("detach", _METHODS),
    _strided: [
        *spelled("transpose swapaxes t permute movedim narrow select expand", _METHODS),
        *(getattr(Tensor, name).__get__ for name in ("T", "mT")),
    ],
    _index: [Tensor.__getitem__],
    _expand_as: [Tensor.expand_as],
    _split: spelled("split chunk unbind", _METHODS),
    _cat: spelled("cat concat", [torch]),
    _gather: spelled("index_select", _METHODS),
    _embedding: [F.embedding],
    _scatter: spelled("index_add index_add_", _METHODS),
    _scatter_add: spelled("scatter_add scatter_add_", _METHODS),
}
RULES = {function: rule for rule, functions in _BY_RULE.items() for function in functions}
