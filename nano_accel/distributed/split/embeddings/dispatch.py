"""Runs any of PyTorch's operators on split tensors, moving as few rows as it allows."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import Spread
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import pytree, torch_private

aten = torch.ops.aten
_READ_NOTHING = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.new_empty, aten.new_zeros, aten.new_ones),
    *(aten.new_full, aten.new_empty_strided),
}
_ALSO_POINTWISE = {aten.zero_, aten.fill_, aten.copy_, aten.nan_to_num_}

Held = list[tuple[Tensor, Spread]]


class Operators(torch_private.DispatchMode):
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
        held = self._held(operands)
        if not held or operator.overloadpacket in _READ_NOTHING:
            return operator(*args, **kwargs)
        if operator.is_view:
            output = operator(*args, **kwargs)
            # In inference mode `reshape` and `to` arrive here, and they may have copied.
            if all(map(owners.find, pytree.operands((output,), {}))):
                return output
        places = torch_private.written_arguments(operator)
        targets = tuple(args[i] if i < len(args) else kwargs.get(name) for i, name in places)
        written = self._held(pytree.operands(targets, {}))
        if why := self._why_whole(operator, operands, written):
            owners.join((spread.table for _, spread in held), why)
            return operator(*args, **kwargs)
        if written and _is_row_by_row(operator, args, held, written):
            return self._on_own_rows(operator, args, kwargs, held, written[0][1])
        total = self._total(operator, args, kwargs, held[0][1])
        if total is not None:
            return total
        with contextlib.ExitStack() as stack:
            for tensor, spread in held:
                stack.enter_context(owners.borrowing(spread, *spread.rows_under(tensor)))
            owners.agree_to_write((spread.table for _, spread in written), str(operator))
            for _, spread in written:
                spread.note_write()
            return operator(*args, **kwargs)

    def _why_whole(self, operator: Any, operands: list[Tensor], written: Held) -> str | None:
        """Borrowed rows won't do where autograd keeps them, or where each step would want them."""
        if self._owners.job.hooks.calls.inside:
            return "the model reads its weight directly"
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
        if learns or self._in_custom_function:
            return "its weight is used directly, with gradients on"
        if written and torch.Tag.inplace_view in operator.tags:
            return f"{operator} changed its shape"
        return None

    def _held(self, tensors: list[Tensor]) -> Held:
        return [(tensor, spread) for tensor in tensors if (spread := self._owners.find(tensor))]

    def _total(self, operator: Any, args: Args, kwargs: Kwargs, spread: Spread) -> Tensor | None:
        if operator is aten.sum.default:
            order = None
        elif operator is aten.linalg_vector_norm.default and len(args) <= 2:
            order = float(args[1]) if len(args) == 2 else 2.0
        else:
            return None
        tensor, whole = args[0], spread.tensor
        is_all = tensor.is_contiguous() and tensor.nbytes == whole.nbytes
        if kwargs or not is_all or tensor.dtype is not whole.dtype:
            return None
        return self._owners.total(spread, order)

    def _on_own_rows(
        self, operator: Any, args: Args, kwargs: Kwargs, held: Held, target: Spread
    ) -> Tensor:
        table, tables = target.table, [spread.table for _, spread in held]
        self._owners.agree_to_write(tables, str(operator))
        if not all(each.is_split for each in tables):
            self._owners.join(tables, "it was combined with a table that is whole")
            return operator(*args, **kwargs)

        def own(tensor: Tensor) -> Tensor:
            has_rows = tensor.dim() == 2 and len(tensor) == table.shape[0]
            return tensor[table.start : table.stop] if has_rows else tensor

        target.note_write()
        operator(*pytree.map_tensors(own, args), **pytree.map_tensors(own, kwargs))
        return args[0]


def _is_row_by_row(operator: Any, args: Args, held: Held, written: Held) -> bool:
    """Whether it changes all of one split tensor, and each row from the same row of the others."""
    if torch.Tag.pointwise not in operator.tags and operator.overloadpacket not in _ALSO_POINTWISE:
        return False
    if len(written) > 1 or written[0][0] is not args[0]:
        return False
    if any(tensor.layout is not torch.strided for tensor in pytree.operands(args, {})):
        return False
    return all(spread.is_all(tensor) and tensor.shape == args[0].shape for tensor, spread in held)
