"""Tracks large logits through reshaping to their loss, which then need not read all of them.

A tracked tensor holds its true values, and every function but the loss runs as it always does.
"""

from __future__ import annotations

import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nano_accel.distributed.split import cross_entropy, operations, trial
from nano_accel.hooks.calls import Args, Kwargs, may_run_again
from nano_accel.system import pytree, torch_private

_KEEP_SHAPE = operations.named("contiguous float double to type clone detach cpu")
_RESHAPE = operations.named("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
_REORDER = operations.named("transpose swapaxes permute movedim t narrow select __getitem__")
_PLAIN_INDICES = (int, slice, types.EllipsisType, types.NoneType)
_WATCH_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]


class _Origin(NamedTuple):
    logits: cross_entropy.Logits
    # Which row of the logits each value is from. It has the tensor's shape, and stride 0 along
    # the classes.
    rows: Tensor
    # Leads a gradient to this worker's own rows. None once the graph has been cut.
    own: Tensor | None
    version: int


_origins = WeakIdKeyDictionary()


class _Tracked(Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        tracked: list[Tensor] = [t for t in pytree.operands(args, kwargs or {}) if type(t) is cls]
        # Plain for the length of the call, so that no result, copy or pickle has this class.
        for tensor in tracked:
            tensor.__class__ = Tensor
        try:
            return _run(function, args, kwargs or {}, tracked)
        finally:
            for tensor in tracked:
                if tensor in _origins:
                    tensor.__class__ = cls


def track(whole: Tensor, own: Tensor, logits: cross_entropy.Logits) -> None:
    rows = torch.arange(len(logits.table)).view(*whole.shape[:-1], 1).expand(whole.shape)
    _track(whole, logits, rows, cross_entropy.link(own) if whole.requires_grad else None)


def watch(tensors: Any) -> None:
    """A backward is to give the gradients of these."""
    for tensor in tensors:
        if type(tensor) is _Tracked:
            _origins[tensor].logits.uses.watched = True


def release_all() -> None:
    for tensor in list(_origins.keys()):
        tensor.__class__ = Tensor
    _origins.clear()


def _track(tensor: Tensor, logits: cross_entropy.Logits, rows: Tensor, own: Tensor | None) -> None:
    own = None if tensor.grad_fn is None else own
    _origins[tensor] = _Origin(logits, rows, own, torch_private.version(tensor))
    tensor.__class__ = _Tracked


def _run(function: Any, args: Args, kwargs: Kwargs, tracked: list[Tensor]) -> Any:
    origins = [origin for tensor in tracked if (origin := _origins.get(tensor))]
    if function in _WATCH_GRADIENT:
        for each in origins:
            each.logits.uses.watched = True
    if function in operations.METADATA_OPS or not origins:
        return function(*args, **kwargs)
    first, origin = tracked[0], origins[0]
    is_intact = bool(args) and args[0] is first and torch_private.version(first) == origin.version
    if is_intact and function in (F.cross_entropy, F.nll_loss):
        loss = _loss(function, first, origin, args, kwargs)
        if loss is not None:
            return loss
    output = function(*args, **kwargs)
    rows = _rows_after(function, origin, args, kwargs, output) if is_intact else None
    if rows is not None and output is not first:
        _track(output, origin.logits, rows, origin.own)
    elif rows is None and _may_expose(tracked, output):
        for each in origins:
            each.logits.uses.exposed = True
    return output


def _rows_after(
    function: Any, origin: _Origin, args: Args, kwargs: Kwargs, output: Any
) -> Tensor | None:
    rows, table = origin.rows, origin.logits.table
    if type(output) is not Tensor or not trial.is_dense(output) or not output.numel():
        return None
    if output.dtype not in (table.dtype, torch.promote_types(table.dtype, torch.float32)):
        return None
    if function in _KEEP_SHAPE:
        return rows
    classes = table.shape[1]
    if function in _RESHAPE and _class_dim(rows, classes) == rows.dim() - 1:
        if output.shape[-1] == classes and output.numel() == rows.numel():
            return rows[..., 0].reshape(*output.shape[:-1], 1).expand(output.shape)
    elif function in _REORDER:
        index = args[1] if function is Tensor.__getitem__ else ()
        if all(type(i) in _PLAIN_INDICES for i in (index if type(index) is tuple else (index,))):
            rows = function(rows, *args[1:], **kwargs)
            return None if _class_dim(rows, classes) is None else rows
    return None


def _class_dim(rows: Tensor, classes: int) -> int | None:
    dims = (dim for dim, size in enumerate(rows.shape) if size == classes and not rows.stride(dim))
    return next(dims, None)


def _may_expose(tracked: list[Tensor], output: Any) -> bool:
    """Whether the values may from now on change without their version changing, as by `data`."""
    results = pytree.operands((output,), {})
    if (
        not results
        or any(t.is_inference() for t in tracked)
        or not all(map(trial.is_dense, results))
    ):
        return True
    memory = {tensor.untyped_storage().data_ptr() for tensor in tracked}
    return any(type(t) is not Tensor or t.untyped_storage().data_ptr() in memory for t in results)


def _loss(
    function: Any, tensor: Tensor, origin: _Origin, args: Args, kwargs: Kwargs
) -> Tensor | None:
    if tensor.requires_grad and origin.own is None:
        return None
    if (
        may_run_again()
        or torch_private.in_functional_transform()
        or torch_private.in_forward_mode()
    ):
        return None
    if len(args) != 2 or _class_dim(origin.rows, origin.logits.table.shape[1]) != 1:
        return None
    call = cross_entropy.Call(function is F.cross_entropy, *args, **kwargs)
    return cross_entropy.compute(call, origin.logits, origin.rows.select(1, 0), origin.own)
