"""Learns the backward pass with which a step ends."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture.copies import Copies
from nano_accel.capture.operators import Operators
from nano_accel.capture.trace import Backward, Gradient
from nano_accel.graph.nodes import Meta
from nano_accel.ir.nodes import Buffer, Opaque, View, is_random
from nano_accel.runtime.traceable import Untraceable
from nano_accel.system import torch_private
from nano_accel.system.topological import postorder


def learned(copies: Copies, operators: Operators, loss: int) -> Backward:
    """`backward` from that slot."""
    root, first = copies.of_slots[loss], operators.count
    leaves = tuple(copies.of_slots[slot] for slot in copies.leaves)
    has_hooks = any(call.signature.hooks for call in copies.calls)
    if has_hooks and copies.continued:
        raise Untraceable("it has a hook, and a result from before its first model call")
    # A hook may write to a leaf's gradient, so then no node may go on to read that memory.
    note = functools.partial(_note_gradient, copies, operators, None if has_hooks else first)
    with contextlib.ExitStack() as stack:
        for slot, leaf in zip(copies.leaves, leaves, strict=True):
            stack.enter_context(leaf.register_hook(functools.partial(note, slot)))
        stack.enter_context(operators.watching())
        operators.is_ending = True
        torch_private.gradients((root,), (torch.ones_like(root),), leaves)
    if any(map(is_random, nodes := operators.take())):
        raise Untraceable("its backward pass draws random numbers")
    routine, unspent = operators.routine(nodes, range(first, operators.count)), _unspent(copies)
    if any(call.adopted in unspent for call in copies.calls):  # its holders can't be counted
        raise Untraceable("a tensor that it has written to may have a second backward pass")
    inputs, gradients = copies.inputs, copies.gradients
    return Backward(loss, gradients, routine, inputs, copies.leaves, unspent, copies.continued)


def _note_gradient(
    copies: Copies, operators: Operators, first: int | None, leaf: int, grad: Tensor | None
) -> None:
    """It lies as its leaf does. It may be computed in place, in a buffer from `first` on."""
    if grad is None:
        return
    with torch_private.unobserved():
        meta = Meta.of(torch.empty_like(copies.of_slots[leaf]))
    meta, view, slot = meta._replace(shape=(*meta.shape,)), operators.view(grad), copies.add(None)
    buffer = operators.buffers[number := view.buffer]
    is_whole = buffer.numel == meta.numel and view.lies_as(meta.strides)
    if first is not None and number >= first and is_whole and buffer.is_temporary:
        buffer.slot = slot
    else:
        number = operators.new(Buffer(meta.numel, meta.dtype, slot))
        own = View(number, 0, meta.shape, meta.strides, meta.dtype)
        operators.emit(Opaque("copy", Tensor.copy_, [own, view], {}, False, [None], [own]))
    copies.gradients.append(Gradient(leaf, slot, number, meta))


def _unspent(copies: Copies) -> list[int]:
    """A result is spent if backward from it would reach a saved tensor that has been freed."""
    results = (pair for call in copies.calls for pair in call.results.items())
    nodes = {slot: copies.of_slots[slot].grad_fn for slot, each in results if each.requires_grad}
    spent: set[Any] = set()
    for node in postorder(nodes.values(), torch_private.next_nodes):
        reaches_one = not spent.isdisjoint(torch_private.next_nodes(node))
        if reaches_one or torch_private.has_freed_tensors(node):
            spent.add(node)
    return [slot for slot, node in nodes.items() if node not in spent]
