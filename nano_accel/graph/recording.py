"""The calls that have been deferred since the last time a value was needed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from nano_accel.graph import deferred, effects
from nano_accel.graph.deferred import pending
from nano_accel.graph.nodes import OUTPUT, Input, Meta
from nano_accel.graph.rules import Signature
from nano_accel.graph.thread_state import ThreadState
from nano_accel.ops import layouts
from nano_accel.system import copy_on_write, exposure, torch_private

# A recording is computed once it has so many calls, or keeps so much memory from being freed.
_MOST_ENTRIES = 8192
_MOST_BYTES = 64 << 20


class Owner(Protocol):
    def compute(self, recording: Recording, is_last: bool) -> None: ...


class Recording:
    def __init__(self, owner: Owner, is_beside_user_code: bool, is_on_every_rank: bool) -> None:
        # As `Graph` takes them.
        self.entries: list[Any] = []
        self.inputs: dict[int, Tensor] = {}
        self.state, self.is_open, self.lock = ThreadState(), True, threading.RLock()
        # What the owner has made of it, so that an interrupted run can go on.
        self.progress: Any = None
        # Whether it must be computed before any more of the user's code runs.
        self.is_full = False
        self._owner = owner
        self._is_beside_user_code, self._is_on_every_rank = is_beside_user_code, is_on_every_rank
        self._numbers: dict[int, int] = {}
        self._placeholders: dict[int, weakref.ref[Tensor]] = {}
        # For each value the one whose memory it has, and for that one all its views.
        self._bases: list[int] = []
        self._views: dict[int, list[int]] = {}
        self._saved: set[int] = set()
        # The storages of the inputs, by their addresses.
        self._read: set[int | None] = set()
        self._written: set[int | None] = set()
        # The inputs that may change past PyTorch, as they were when they were read.
        self._exposed: dict[int, Tensor] = {}
        # Those copies that have taken their tensor's place, each with the tensor.
        self.outdated: list[tuple[Tensor, Tensor]] = []
        self._bytes = self._largest = 0

    def visible(self) -> dict[int, Tensor]:
        """The deferred tensors that Python still holds."""
        found = ((number, reference()) for number, reference in self._placeholders.items())
        return {n: each for n, each in found if each is not None and self.has(each)}

    @property
    def has_exposed_inputs(self) -> bool:
        return bool(self._exposed)

    def has(self, tensor: Tensor) -> bool:
        own = pending(tensor)
        return own is not None and own.source is self

    def conflicts(self, tensors: Sequence[Tensor], may_write: bool) -> bool:
        """Whether a function of these ordinary tensors must wait for what has been recorded."""
        addresses = self._read if may_write else self._written
        for tensor in tensors if addresses else ():
            if not pending(tensor):
                address = effects.address(tensor)
                if address is None or address in addresses:
                    return True
        return False

    def accepts(self, signature: Signature, operands: Sequence[Tensor]) -> bool:
        if self._written and self.conflicts(operands, False):
            return False
        for place in signature.call.writes:
            if pending(operands[place]) or self.conflicts([operands[place]], True):
                return False
        if not signature.in_place:
            return True
        is_repeated = any(each is operands[0] for each in operands[1:])
        return not is_repeated and self._can_replace(operands[0], signature)

    def _can_replace(self, target: Tensor, signature: Signature) -> bool:
        """A change in place becomes a new value, where nothing else can see the old one."""
        if not (own := pending(target)):
            is_free = type(target) is Tensor and not (target.requires_grad or target.is_inference())
            return (
                signature.call.kind == "scatter"
                and is_free
                and not torch_private.is_profiled()  # it may hold the tensor, which prevents a swap
                and not (exposure.has_aliases(target) or exposure.has_outside_writers(target))
                and not self.conflicts([target], True)
            )
        base = self._bases[own.number]
        others = (n for n in self._views.get(base, ()) if n != own.number)
        if base in self._saved or any(map(self._is_alive, others)):
            return False
        views = (self.entries[n][0] for n in self._views.get(base, [base])[1:])
        return all(call.kind == "reshape" for call in views)

    def _is_alive(self, number: int) -> bool:
        return number in self._placeholders and self._placeholders[number]() is not None

    def add(self, signature: Signature, operands: Sequence[Any], drawn: Sequence[Tensor]) -> Tensor:
        call, target = signature.call, operands[0]
        if signature.in_place and not pending(target):
            operands = [deferred.defer(target, self), *operands[1:]]
        numbers = [own.number if (own := pending(x)) else self._input(x) for x in operands]
        for each in drawn:
            numbers.append(self._new_input(each, False))
        number = len(self.entries)
        self.entries.append((call, *numbers))
        self._bases.append(base := self._bases[numbers[0]] if call.is_view else number)
        if call.is_view:
            self._views.setdefault(base, [base]).append(number)
        for place in call.saves:
            self._saved.add(self._bases[number if place == OUTPUT else numbers[place]])
        for place in call.writes:
            self._written.add(effects.address(operands[place]))
            if self._exposed.pop(numbers[place], None) is not None:
                self.is_full |= exposure.may_be_read(operands[place])
        if signature.in_place and (own := pending(target)):
            self._placeholders.pop(own.number, None)
            own.number, own.meta = number, call.output
            target.requires_grad = call.output.requires_grad
        else:
            target = deferred.placeholder_for(self, number, call.output)
        self._placeholders[number] = weakref.ref(target)
        self.is_full |= number >= _MOST_ENTRIES
        return target

    def _input(self, tensor: Tensor) -> int:
        number = self._numbers.get(id(tensor))
        if number is not None:
            copy = self._exposed.get(number)
            if copy is None or copy_on_write.is_unchanged(tensor, copy):
                return number
        number = self._numbers[id(tensor)] = self._new_input(tensor, True)
        self._read.add(torch_private.storage_address(tensor))
        if self._is_beside_user_code and exposure.is_exposed(tensor):
            self._exposed[number] = tensor.detach().clone()
            if not self._is_on_every_rank:  # another rank's tensor may not be exposed
                self._count(tensor.nbytes)
        return number

    def _new_input(self, tensor: Tensor, is_held: bool) -> int:
        number = len(self.entries)
        self.entries.append(tuple.__new__(Input, (Meta.of(tensor), is_held)))
        self._bases.append(number)
        self.inputs[number] = tensor
        # In training, plain keeps a dropout's mask too.
        if type(tensor) is not nn.Parameter and (is_held or not self.state.is_training):
            self._count(tensor.nbytes)
        return number

    def _count(self, nbytes: int) -> None:
        """The largest is left out, since one large batch is no reason to cut a graph."""
        self._bytes, self._largest = self._bytes + nbytes, max(self._largest, nbytes)
        self.is_full |= self._is_beside_user_code and self._bytes - self._largest > _MOST_BYTES

    def inputs_as_recorded(self) -> dict[int, Tensor]:
        """An input that has been written to unseen is replaced by its earlier values."""
        for number, copy in self._exposed.items():
            if copy_on_write.is_unchanged(tensor := self.inputs[number], copy):
                exposure.acquit(tensor)
            else:
                self.outdated.append((copy, tensor))
                self.inputs[number] = layouts.with_values(tensor, copy)
        self._exposed = {}
        return dict(self.inputs)

    def resolve(self, is_last: bool = False) -> None:
        with self.lock, self.state.restored():
            self.is_open = False
            if self.entries:
                self._owner.compute(self, is_last)
                for copy, tensor in self.outdated:  # backward reads what it holds now, as in plain
                    copy.copy_(tensor.detach())
                self.entries, self.inputs, self.outdated, self.progress = [], {}, [], None
