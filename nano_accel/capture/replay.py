"""Gives the results of a step a true history, by having PyTorch compute its calls again.

PyTorch's results go into the memory that ours have, so that the user's aliases stay aliases.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture.frame import Frame
from nano_accel.capture.trace import Call
from nano_accel.system import pytree, torch_private
from nano_accel.system.topological import postorder


def replay(frame: Frame) -> None:
    """Of the calls that it has run. Saved tensors end as they were, though an input has changed."""
    calls, places = (
        frame.trace.path(frame.cursor[0]),
        {c: n for n, c in enumerate(frame.trace.calls)},
    )
    results = {slot: each for call in calls for slot, each in call.results.items()}
    own = frame.memory.blocks
    blocks = {number: own[number] for call in calls for number in call.created if number in own}
    # The user may have read these values, or written to them.
    before = [(block, block.clone()) for block in blocks.values()]
    values, state, mode = [*frame.values], torch.get_rng_state(), _InOurMemory(blocks)
    try:
        for call in calls:
            if call.is_random:
                torch.set_rng_state(frame.states[places[call]])
            for slot, output in zip(call.outputs, _again(call, values, mode), strict=True):
                if slot in call.results:
                    values[slot] = output
    finally:
        torch.set_rng_state(state)
        for block, copy in before:
            block.data.copy_(copy)
    for slot in results:
        ours = frame.values[slot]
        if ours.grad_fn is not None:  # an alias that no mode has seen made may lead to this node
            ours.grad_fn.successor = ours
        torch_private.swap(ours, values[slot])


def passes_on(loss: Tensor) -> bool:
    """Whether backward from it reaches such an alias, and so goes through some nodes twice."""
    nodes = postorder([loss.grad_fn] * (not loss.is_leaf), torch_private.next_nodes)
    return any(getattr(each, "successor", None) is not None for each in nodes)


def _again(call: Call, values: list[Any], mode: _InOurMemory) -> Any:
    """Running statistics have been updated already, so it gets copies of those."""
    own = {slot: values[slot].clone() for slot in call.updated}
    mode.created = iter(call.created)
    with torch_private.observed_anew(), mode:
        found = call.run(lambda slot: own.get(slot, values[slot]))
    return found if call.container else (found,)


class _InOurMemory(torch_private.DispatchMode):
    def __init__(self, blocks: Mapping[int, Tensor]) -> None:
        super().__init__()
        # They share the version counters too, which an alias that is made in here would not.
        self._aliases = {number: block.detach() for number, block in blocks.items()}
        # For a result that PyTorch would give a counter of its own, as `reshape` does a copy.
        self._spares = {block.untyped_storage(): block.detach() for block in blocks.values()}
        # The buffers of the storages that the running call is to make, in their order.
        self.created: Iterator[int] = iter(())

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = {each.untyped_storage() for each in pytree.operands(args, kwargs or {})}

        def moved(output: Tensor) -> Tensor:
            if (storage := output.untyped_storage()) in given:
                is_apart = torch_private.operator_name(operator) == "_unsafe_view"
                alias = self._spares.pop(storage, None) if is_apart else None
            elif (alias := self._aliases.pop(next(self.created, -1), None)) is not None:
                if alias.untyped_storage().nbytes() != storage.nbytes():
                    return output
                alias.untyped_storage().copy_(storage)
            if alias is None:
                return output
            alias.data = alias.as_strided(output.shape, output.stride(), output.storage_offset())
            return alias

        return pytree.map_tensors(moved, operator(*args, **(kwargs or {})))
