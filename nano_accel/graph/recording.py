"""The calls that have been deferred since the last time a value was needed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nano_accel.graph import deferred
from nano_accel.graph.deferred import Deferred
from nano_accel.graph.nodes import OUTPUT, Input, Meta
from nano_accel.graph.rules import Signature
from nano_accel.graph.thread_state import ThreadState
from nano_accel.ops import layouts
from nano_accel.system import copy_on_write, torch_private


class Owner(Protocol):
    def compute(self, recording: Recording, is_last: bool) -> None: ...

    def extend(self, recording: Recording, function: Any, args: Any, kwargs: Any) -> Any: ...


class Recording:
    def __init__(self, owner: Owner) -> None:
        # As `Graph` takes them.
        self.entries: list[Any] = []
        self.inputs: dict[int, Tensor] = {}
        self.state, self.is_open, self.lock = ThreadState(), True, threading.RLock()
        # What the owner has made of it, so that an interrupted run can go on.
        self.progress: Any = None
        # The inputs as they were, with their versions, if it outlives the model's call.
        self.copies: dict[int, tuple[Tensor, int]] | None = None
        self._owner = owner
        self._numbers: dict[int, int] = {}
        self._placeholders: dict[int, weakref.ref[Deferred]] = {}
        # For each value the one whose memory it has, and for that one all its views.
        self._bases: list[int] = []
        self._views: dict[int, list[int]] = {}
        self._saved: set[int] = set()
        # The storages of the inputs, by their addresses.
        self._read: set[int] = set()
        self._written: set[int] = set()
        # The inputs that may change past PyTorch, as they were when they were read.
        self._exposed: dict[int, Tensor] = {}

    @property
    def has_writes(self) -> bool:
        return bool(self._written)

    @property
    def is_unresolved(self) -> bool:
        return bool(self.entries)

    def visible(self) -> dict[int, Deferred]:
        found = ((number, reference()) for number, reference in self._placeholders.items())
        return {number: each for number, each in found if type(each) is Deferred}

    def base_of(self, number: int) -> int:
        return self._bases[number]

    def conflicts(self, tensors: Sequence[Tensor], may_write: bool) -> bool:
        """Whether a function of these ordinary tensors must wait for what has been recorded."""
        addresses = self._read if may_write else self._written
        for tensor in tensors if addresses else ():
            if type(tensor) is not Deferred and _address(tensor) in addresses:
                return True
        return False

    def accepts(self, signature: Signature, operands: Sequence[Tensor]) -> bool:
        for place in signature.call.writes:
            if type(operands[place]) is Deferred or self.conflicts([operands[place]], True):
                return False
        if signature.in_place and any(each is operands[0] for each in operands[1:]):
            return False
        return not signature.in_place or self._can_replace(operands[0], signature)

    def _can_replace(self, target: Any, signature: Signature) -> bool:
        """A change in place becomes a new value, where nothing else can see the old one."""
        if type(target) is not Deferred:
            is_alone = torch_private.native_owners(target) == 1 and not torch_private.other_views(
                target
            )
            is_free = type(target) is Tensor and not (target.requires_grad or target.is_inference())
            is_free = is_free and not copy_on_write.has_outside_writers(target)
            return (
                signature.call.kind == "scatter"
                and is_alone
                and is_free
                and not self.conflicts([target], True)
            )
        base = self._bases[target._number]
        others = (n for n in self._views.get(base, ()) if n != target._number)
        if base in self._saved or any(map(self._is_alive, others)):
            return False
        views = (self.entries[n][0] for n in self._views.get(base, [base])[1:])
        return all(call.kind == "reshape" for call in views)

    def _is_alive(self, number: int) -> bool:
        return number in self._placeholders and self._placeholders[number]() is not None

    def add(self, signature: Signature, operands: Sequence[Any], drawn: Sequence[Tensor]) -> Tensor:
        call, target = signature.call, operands[0]
        if signature.in_place and type(target) is not Deferred:
            operands = [deferred.defer(target, self, -1), *operands[1:]]
        numbers = [x._number if type(x) is Deferred else self._input(x, True) for x in operands]
        numbers += [self._input(each, False) for each in drawn]
        number = len(self.entries)
        self.entries.append((call, *numbers))
        self._bases.append(base := self._bases[numbers[0]] if call.is_view else number)
        if call.is_view:
            self._views.setdefault(base, [base]).append(number)
        for place in call.saves:
            self._saved.add(self._bases[number if place == OUTPUT else numbers[place]])
        for place in call.writes:
            self._written.add(_address(operands[place]))
            self._exposed.pop(numbers[place], None)
        if not signature.in_place:
            target = deferred.placeholder_for(self, number, call.output)
        else:
            self._placeholders.pop(target._number, None)
            target._number, target._meta = number, call.output
        self._placeholders[number] = weakref.ref(target)
        return target

    def _input(self, tensor: Tensor, is_held: bool) -> int:
        number = self._numbers.get(id(tensor))
        if number is not None:
            return number
        number, meta = len(self.entries), Meta.of(tensor)
        if is_held:
            self._read.add(_address(tensor))
            copy_on_write.note_holders(tensor)
            if type(tensor) is Tensor and copy_on_write.has_outside_writers(tensor):
                self._exposed[number] = tensor.detach().clone()
            else:
                self._numbers[id(tensor)] = number
        self.entries.append(Input(meta, is_held))
        self._bases.append(number)
        self.inputs[number] = tensor
        return number

    def outlive_call(self) -> None:
        """No mode sees the loop's functions, so from here on the inputs may change unseen."""
        self._undo_outside_writes()
        self.copies = {}
        self._numbers.clear()  # an input that is replaced below leaves its id to another tensor
        for number, tensor in self.inputs.items():
            self.copies[number] = (
                copy_on_write.copy_of(tensor.detach()),
                torch_private.version(tensor),
            )
            if not tensor.is_leaf:  # a change in place would move it in autograd's graph too
                self.inputs[number] = layouts.Relaid.apply(tensor, None)

    def inputs_as_recorded(self) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Also gives those of them that count as changed in place once they have been used."""
        self._undo_outside_writes()
        inputs, stale = dict(self.inputs), []
        for number, (copy, version) in (self.copies or {}).items():
            tensor = inputs[number]
            if not self.entries[number].meta.requires_grad:
                inputs[number] = tensor = tensor.detach()
            if torch_private.version(tensor) != version:
                inputs[number] = _Replaced.apply(tensor, [copy])
                stale.append(inputs[number])
            elif not copy_on_write.is_unchanged(tensor, copy):
                inputs[number] = _with_values(tensor, copy)
        return inputs, stale

    def _undo_outside_writes(self) -> None:
        for number, copy in self._exposed.items():
            if not copy_on_write.is_unchanged(self.inputs[number], copy):
                self.inputs[number] = _with_values(self.inputs[number], copy)
        self._exposed = {}

    def extend(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.copies is None or not self.is_open:
            return None
        return self._owner.extend(self, function, args, kwargs)

    def resolve(self, is_last: bool = False) -> None:
        with self.lock, self.state.restored():
            self.is_open = False
            if self.entries:
                self._owner.compute(self, is_last)
                self.entries, self.inputs, self.copies, self.progress = [], {}, None, None


class _Replaced(torch.autograd.Function):
    """As `_with_values`, but with a version counter of its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """It takes the tensor's place in autograd's graph."""
    return layouts.Relaid.apply(tensor, lambda _: values)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return torch_private.storage_address(tensor) if is_plain and tensor.is_cpu else 0
