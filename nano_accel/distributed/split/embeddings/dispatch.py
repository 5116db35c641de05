"""A dispatch mode that runs any operator on sharded tensors, moving as few rows as it can."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import ShardedStorage
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import pytree, torch_private

aten = torch.ops.aten
_READ_NOTHING = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.new_empty, aten.new_zeros, aten.new_ones),
    *(aten.new_full, aten.new_empty_strided),
}
_ALSO_POINTWISE = {aten.zero_, aten.fill_, aten.copy_, aten.nan_to_num_}

Operands = list[tuple[Tensor, ShardedStorage]]


class ShardedDispatch(torch_private.DispatchMode):
    def __init__(self, owners: Owners) -> None:
        super().__init__()
        self._owners = owners
        # Autograd hides this from a dispatch mode.
        self._in_custom_function = torch_private.in_custom_function()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, owners = kwargs or {}, self._owners
        operands = pytree.operands(args, kwargs)
        sharded = self._sharded_among(operands)
        if not sharded or operator.overloadpacket in _READ_NOTHING:
            return operator(*args, **kwargs)
        if operator.is_view:
            output = operator(*args, **kwargs)
            # In inference mode `reshape` and `to` arrive here, and they may have copied.
            if all(map(owners.find, pytree.operands((output,), {}))):
                return output
        places = torch_private.written_arguments(operator)
        targets = tuple(args[i] if i < len(args) else kwargs.get(name) for i, name in places)
        written = self._sharded_among(pytree.operands(targets, {}))
        if why := self._why_unshard(operator, operands, written):
            owners.unshard((storage.table for _, storage in sharded), why)
            return operator(*args, **kwargs)
        if written and _is_row_by_row(operator, args, sharded, written):
            return self._on_shard(operator, args, kwargs, sharded, written[0][1])
        total = self._reduce(operator, args, kwargs, sharded[0][1])
        if total is not None:
            return total
        with contextlib.ExitStack() as stack:
            for tensor, storage in sharded:
                stack.enter_context(owners.gathered_rows(storage, *storage.rows_under(tensor)))
            owners.agree_to_write((storage.table for _, storage in written), str(operator))
            for _, storage in written:
                storage.record_write()
            return operator(*args, **kwargs)

    def _why_unshard(self, operator: Any, operands: list[Tensor], written: Operands) -> str | None:
        """Gathering rows won't do where autograd keeps them, or each step would want them."""
        calls = self._owners.job.hooks.calls
        if calls.inside or calls.is_in_backward:
            return "the model reads its weight directly"
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
        if learns or self._in_custom_function:
            return "its weight is used directly, with gradients on"
        if written and torch.Tag.inplace_view in operator.tags:
            return f"{operator} changed its shape"
        return None

    def _sharded_among(self, tensors: list[Tensor]) -> Operands:
        return [(tensor, storage) for tensor in tensors if (storage := self._owners.find(tensor))]

    def _reduce(
        self, operator: Any, args: Args, kwargs: Kwargs, storage: ShardedStorage
    ) -> Tensor | None:
        if operator is aten.sum.default:
            order = None
        elif operator is aten.linalg_vector_norm.default and len(args) <= 2:
            order = float(args[1]) if len(args) == 2 else 2.0
        else:
            return None
        tensor, whole = args[0], storage.tensor
        is_all = tensor.is_contiguous() and tensor.nbytes == whole.nbytes
        if kwargs or not is_all or tensor.dtype is not whole.dtype:
            return None
        return self._owners.reduce(storage, order)

    def _on_shard(
        self, operator: Any, args: Args, kwargs: Kwargs, sharded: Operands, target: ShardedStorage
    ) -> Tensor:
        table, tables = target.table, [storage.table for _, storage in sharded]
        self._owners.agree_to_write(tables, str(operator))
        if not all(each.is_split for each in tables):
            self._owners.unshard(tables, "it was combined with a table that is whole")
            return operator(*args, **kwargs)

        def own(tensor: Tensor) -> Tensor:
            has_rows = tensor.dim() == 2 and len(tensor) == table.shape[0]
            return tensor[table.start : table.stop] if has_rows else tensor

        target.record_write()
        operator(*pytree.map_tensors(own, args), **pytree.map_tensors(own, kwargs))
        return args[0]


def _is_row_by_row(operator: Any, args: Args, sharded: Operands, written: Operands) -> bool:
    """Whether it changes all of one sharded tensor, each row from the same row of the others."""
    if torch.Tag.pointwise not in operator.tags and operator.overloadpacket not in _ALSO_POINTWISE:
        return False
    if len(written) > 1 or written[0][0] is not args[0]:
        return False
    if any(tensor.layout is not torch.strided for tensor in pytree.operands(args, {})):
        return False
    return all(
        storage.is_all(tensor) and tensor.shape == args[0].shape for tensor, storage in sharded
    )
