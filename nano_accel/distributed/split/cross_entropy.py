"""Cross-entropy on logits in shared memory: a worker reads its own shard, and little else."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint

_CACHED_VALUES = 1 << 16


@dataclasses.dataclass
class Uses:
    """What this worker's loop has done with one output."""

    group: Group
    normalised: bool = False
    # The user can see its gradient, so that must be computed for the whole batch.
    watched: bool = False
    # Its memory was handed out, so it may no longer hold the logits.
    exposed: bool = False


class Logits(NamedTuple):
    table: Tensor
    # Each row's `log_sum_exp_terms`, if the workers expected them to be needed.
    log_sum_exp: Tensor | None
    own_rows: Tensor
    uses: Uses


class Call(NamedTuple):
    normalises: bool
    input: Tensor
    target: Any
    weight: Tensor | None = None
    size_average: Any = None
    ignore_index: int = -100
    reduce: Any = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


def log_sum_exp_terms(table: Tensor) -> Tensor:
    """For each row, the two numbers that `log_softmax` subtracts."""
    wide = torch.promote_types(table.dtype, torch.float32)
    log_sum_exp = table.new_empty(2, len(table), dtype=wide)
    for chunk in _chunks(table):
        logits = table[chunk].to(wide)
        torch.amax(logits, 1, out=log_sum_exp[0, chunk])
        torch.amax(logits.log_softmax(1), 1, out=log_sum_exp[1, chunk])
    log_sum_exp[1].neg_()
    return log_sum_exp.t().contiguous()


def link(tensor: Tensor) -> Tensor:
    """Zeros that take no memory, and pass their gradient on to `tensor`."""
    return _Link.apply(tensor)


def compute(call: Call, logits: Logits, rows: Tensor, own: Tensor | None) -> Tensor | None:
    """The loss, or None for a call that PyTorch is to compute, or to refuse."""
    if not _is_usual(call, logits.table, rows):
        return None
    shape, rows, target = rows.shape, rows.flatten(), call.target.flatten()
    counted = target != call.ignore_index
    target = target.where(counted, 0)
    if target.min() < 0 or target.max() >= logits.table.shape[1]:
        return None
    given = call.input.movedim(1, -1)
    if logits.uses.exposed and not _same_bits(given.detach(), logits.table[rows]):
        return None
    logits.uses.normalised |= call.normalises
    picked, mean = _LogProbabilities.apply(link(given), own, logits, rows, target, call)
    weights = counted.to(picked.dtype)
    if call.weight is not None:
        weights = weights * call.weight[target]
    if call.label_smoothing:
        picked = picked * (1 - call.label_smoothing) + mean * call.label_smoothing
    each = (-picked * weights).where(counted, 0)
    if call.reduction == "none":
        return each.view(shape)
    return each.sum() if call.reduction == "sum" else each.sum() / weights.sum()


def _is_usual(call: Call, table: Tensor, rows: Tensor) -> bool:
    target, weight, wide = call.target, call.weight, torch.promote_types(table.dtype, torch.float32)
    if call.input.dtype != wide and not torch.is_autocast_enabled("cpu"):
        return False
    if not _is_plain(target) or target.dtype != torch.long or target.shape != rows.shape:
        return False
    if weight is not None and (
        not _is_plain(weight)
        or (weight.dtype, weight.shape) != (wide, table.shape[1:])
        or weight.requires_grad
        or call.label_smoothing
    ):
        return False
    is_legacy = call.size_average is not None or call.reduce is not None
    is_known = call.reduction in ("none", "sum", "mean") and type(call.ignore_index) is int
    return is_known and not is_legacy and 0 <= call.label_smoothing <= 1


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided


def _same_bits(given: Tensor, expected: Tensor) -> bool:
    """Bits, because a NaN must not send one worker another way than the rest."""
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[given.element_size()]
    return torch.equal(given.view(kind), expected.to(given.dtype).view(given.shape).view(kind))


def _chunks(table: Tensor) -> Iterator[slice]:
    step = max(1, _CACHED_VALUES // table.shape[1])
    return (slice(start, start + step) for start in range(0, len(table), step))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _LogProbabilities(torch.autograd.Function):
    """For each row, that of its target and the mean of all.

    Backward goes straight to the worker's own rows, unless somebody can see the whole gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, own: Any, logits: Logits, rows: Tensor, target: Tensor, call: Call
    ) -> tuple[Tensor, Tensor]:
        table, wide = logits.table, torch.promote_types(logits.table.dtype, torch.float32)
        ctx.save_for_backward(given, table, logits.own_rows.clone(), rows.clone(), target)
        ctx.uses, ctx.group, ctx.normalises = logits.uses, logits.uses.group, call.normalises
        ctx.own_shape, ctx.smooths = None if own is None else own.shape, bool(call.label_smoothing)
        picked = table[rows, target].to(wide)
        mean = table.mean(1, dtype=wide)[rows] if ctx.smooths else torch.zeros_like(picked)
        if call.normalises:
            log_sum_exp = (
                log_sum_exp_terms(table) if logits.log_sum_exp is None else logits.log_sum_exp
            )
            largest, rest = log_sum_exp[rows].unbind(1)
            picked, mean = picked - largest - rest, mean - largest - rest
        return picked, mean

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor, grad_mean: Tensor) -> tuple[Tensor | None, ...]:
        given, table, own_rows, rows, target = ctx.saved_tensors
        group, grad_outputs = ctx.group, torch.stack([grad_picked, grad_mean], 1)
        is_whole = group.alone or ctx.uses.watched or torch.is_grad_enabled()
        if not group.alone:
            checksum = None if is_whole else fingerprint.of_tensors([grad_outputs, rows, target])
            checksums = set(group.barrier("the backward of a loss", checksum))
            is_whole = None in checksums or len(checksums) > 1
        if is_whole:
            values = table[rows].to(grad_outputs.dtype) + given.reshape(len(rows), -1)
            return _logit_gradients(ctx, values, target, grad_outputs).view(given.shape), *[
                None
            ] * 5

        places = rows.new_full((len(table),), -1).index_copy_(0, rows, torch.arange(len(rows)))
        places = places[own_rows]
        target, grad_outputs = target[places], grad_outputs[places] * group.size
        grad = table.new_empty(len(own_rows), table.shape[1])
        for chunk in _chunks(grad):
            values = table.index_select(0, own_rows[chunk]).to(grad_outputs.dtype)
            grad[chunk] = _logit_gradients(ctx, values, target[chunk], grad_outputs[chunk])
        grad.index_fill_(0, (places < 0).nonzero().flatten(), 0)  # rows that a shift has cut off
        return None, grad.view(ctx.own_shape), *[None] * 4


def _logit_gradients(ctx: Any, values: Tensor, target: Tensor, grad_outputs: Tensor) -> Tensor:
    if ctx.normalises:
        grad = values.softmax(1) * -grad_outputs.sum(1, keepdim=True)
    else:
        grad = torch.zeros_like(values)
    grad.scatter_add_(1, target[:, None], grad_outputs[:, :1])
    return grad.add_(grad_outputs[:, 1:] / values.shape[1]) if ctx.smooths else grad
