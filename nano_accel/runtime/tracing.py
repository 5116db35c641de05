"""Notes the kernels and operators that a piece of our own Python runs, without changing them."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nano_accel.runtime import tape
from nano_accel.runtime.operations import Buffer, Count, Operation, Span
from nano_accel.runtime.traceable import ALLOCATIONS, Untraceable, require_ordinary
from nano_accel.system import interrupts, native_library, pytree, torch_private

T = TypeVar("T")

_aten = torch.ops.aten
_SEQUENCES, _MEMORY = (tuple, list), (Tensor, array.array)
_POINTERS = "void *const *"


class Watcher(torch_private.Witness):
    """Sees each operation: a kernel that is given memory, or an operator that is no view."""

    def watch(self, function: Callable[..., T], *args: Any) -> T:
        """Signals wait, since one could leave it in force."""
        return interrupts.held(self._watch, function, args)

    def _watch(self, function: Callable[..., T], args: Any) -> T:
        with torch_private.observed_anew(), self, native_library.intercepted(self._on_kernel):
            return function(*args)

    def operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def kernel(self, proceed: Any, name: str, arguments: Any, values: list[Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or operator is _aten._unsafe_view.default:
            return operator(*args, **kwargs)
        is_lazy = operator is torch_private.LAZY_CLONE  # two buffers must not have one address
        return self.operator(_aten.clone.default if is_lazy else operator, args, kwargs)

    def _on_kernel(self, proceed: Any, name: str, *arguments: Any) -> Any:
        values = _flat(arguments, [])
        if not any(isinstance(each, _MEMORY) for each in values):
            return proceed(name, *arguments)
        own = _unwrapped(arguments) if Count in map(type, values) else arguments
        return self.kernel(proceed, name, own, values)


def _flat(values: Sequence[Any], found: list[Any]) -> list[Any]:
    for each in values:
        _flat(each, found) if isinstance(each, _SEQUENCES) else found.append(each)
    return found


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        return [*map(_unwrapped, value)]
    return value.value if type(value) is Count else value


class Tracer(Watcher):
    def __init__(self, slots: int) -> None:
        """The slots below that number are taken."""
        super().__init__()
        self.operations: list[Operation] = []
        self.slots = slots
        # Why no tape can stand for it, once that is known.
        self.failure: str | None = None
        # The living storages by their addresses.
        self._buffers: dict[int, Buffer] = {}
        self._deaths: list[weakref.ref[Any]] = []
        self._made: list[Buffer] = []

    def _take_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def give(self, tensor: Tensor) -> None:
        """It takes a slot. All that is in its storage is found from there."""
        start = -int(tensor.storage_offset()) * tensor.itemsize
        given = Buffer(tensor.untyped_storage().nbytes(), -1, slot=self._take_slot(), offset=start)
        self._buffers.setdefault(torch_private.storage_address(tensor), given)

    def give_again(self, buffer: Buffer, storage: torch.UntypedStorage) -> None:
        """One that an earlier tape has left in the same memory."""
        self._buffers[storage.data_ptr()] = dataclasses.replace(buffer, born=-1)

    def give_count(self, value: int) -> Count:
        return Count(value, self._take_slot())

    def knows(self, tensor: Tensor) -> bool:
        return torch_private.storage_address(tensor) in self._buffers

    def buffer_of(self, storage: torch.UntypedStorage | None) -> Buffer | None:
        return None if storage is None else self._buffers.get(storage.data_ptr())

    def span(self, tensor: Tensor) -> Span:
        require_ordinary(tensor)
        buffer = self._buffers.get(torch_private.storage_address(tensor))
        if buffer is None or not tensor.numel():
            raise Untraceable("it uses a tensor that is empty, or was not given to it")
        offset = int(tensor.storage_offset()) * tensor.itemsize
        return Span(buffer, offset, (*tensor.shape,), tensor.stride(), tensor.dtype)

    def finish(self, outputs: Sequence[Tensor | None]) -> tape.Tape:
        """The buffers that are still alive stay in a run's memory."""
        self._deaths.clear()
        if self.failure is None:
            with self._noting():
                spans = [each if each is None else self.span(each) for each in outputs]
                return tape.Tape(self.operations, self._made, spans, self.slots)
        raise Untraceable(self.failure)

    def looks_away(self) -> None:
        self.failure = self.failure or "a fallback has run"

    def operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        found = operator(*args, **kwargs)
        with self._noting():
            self.operations.append(self._of_operator(operator, args, kwargs, found))
        return found

    def kernel(self, proceed: Any, name: str, arguments: Any, values: list[Any]) -> Any:
        found = proceed(name, *arguments)
        with self._noting():
            layout, own = native_library.required().layout(name), Operation(name, name)
            pairs = zip(layout.fields, values, strict=True)
            own.values = [self._value(kind, each) for (_, kind, _), each in pairs]
            is_counted = layout.result in ("bool", "int64_t")
            found = own.count = self.give_count(int(found)) if is_counted else None
            self.operations.append(own)
        return found

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the call itself has gone well
            self.failure = self.failure or str(error) or repr(error)

    def _value(self, kind: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.span(value)
        if kind == _POINTERS:
            return [*map(self._at, value)]
        return self._at(value) if kind.endswith("*") and type(value) is int else value

    def _at(self, address: int) -> Span:
        if buffer := self._buffers.get(address):
            return Span(buffer, 0)
        for start, buffer in [*self._buffers.items()]:
            if start < address < start + buffer.nbytes:
                return Span(buffer, address - start)
        raise Untraceable("it uses an address that was not given to it")

    def _of_operator(self, operator: Any, args: Any, kwargs: Any, found: Any) -> Operation:
        name, operands = torch_private.operator_name(operator), pytree.operands(args, kwargs)
        is_dynamic = torch.Tag.dynamic_output_shape in operator.tags and not (
            name == "index" and all(each.dtype is torch.int64 for each in operands[1:])
        )
        # The graph's attention is given its dropout as a mask.
        draws = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
        if is_dynamic or draws or torch.Tag.inplace_view in operator.tags:
            raise Untraceable(f"a tape can't hold {name}")
        own, outputs = Operation(name), [found]
        if isinstance(found, (tuple, list)):
            own.container, outputs = type(found), [*found]
        elif not isinstance(found, Tensor):
            own.answer, outputs = found, []
        own.results = [self._result(each, operands) for each in outputs]
        if name not in ALLOCATIONS:
            spans = [*map(self.span, operands)]
            if not self._lower(own, spans, args, kwargs):
                own.function = torch_private.bare(operator)
                own.arguments = pytree.map_tensors(self.span, ([*args], kwargs))
        return own

    def _result(self, tensor: Any, operands: list[Tensor]) -> Span | int | None:
        place = next((place for place, each in enumerate(operands) if each is tensor), None)
        if tensor is None or place is not None:
            return place
        if not isinstance(tensor, Tensor) or self.knows(tensor) or tensor.storage_offset():
            raise Untraceable("an operator gives something other than a new tensor")
        storage, address = tensor.untyped_storage(), torch_private.storage_address(tensor)
        buffer = Buffer(storage.nbytes(), len(self.operations))
        self._buffers[address], buffers, operations = buffer, self._buffers, self.operations

        def died(_: Any) -> None:
            buffer.died = len(operations)
            buffers.pop(address, None)

        self._made.append(buffer)
        self._deaths.append(weakref.ref(storage, died))
        return self.span(tensor)

    def _lower(self, own: Operation, spans: list[Span], args: Any, kwargs: Any) -> bool:
        """A few operators have a kernel of ours that gives the same bits."""
        made = [each for each in own.results if isinstance(each, Span)]
        kernel, operands = _KERNELS.get(own.name, (None, -1))
        if len(spans) != operands or "alpha" in kwargs or not tape.lie_alike([*spans, *made]):
            return False
        if own.name in ("copy_", "add_") and spans[0].buffer is spans[1].buffer:
            return False
        if own.name == "equal":
            own.count = self.give_count(int(own.answer))
            own.count.__index__()
        elif own.name == "add" and made[0].is_whole:
            own.terms = [each.buffer for each in spans if each.is_whole]
        given = {"copy_": spans[::-1], "add_": [*spans, spans[0]]}.get(own.name, spans + made)
        own.kernel, own.values = kernel, [*given, args[0].numel()]
        return True


# Each operator's kernel, and its number of tensors.
_KERNELS = {
    "clone": ("copy_floats", 1),
    "copy_": ("copy_floats", 2),
    "add": ("add_floats", 2),
    "add_": ("add_floats", 2),
    "equal": ("are_equal", 2),
}


class Skipper(Watcher):
    """Has the Python that a tape was traced from catch up with a run of that tape.

    The operations that the run has done are passed over. Their results are in its memory
    if they are still needed. From there on, all is computed as usual.
    """

    def __init__(self, done: Sequence[Operation], memory: tape.Memory | None) -> None:
        """Without a memory, every result is zeros."""
        super().__init__()
        self._done, self._memory, self._next = done, memory, 0
        # The buffers that were still needed, each with its storage.
        self.kept: list[tuple[Buffer, torch.UntypedStorage]] = []

    def operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if (own := self._passed(torch_private.operator_name(operator))) is None:
            return operator(*args, **kwargs)
        operands = pytree.operands(args, kwargs)
        results = [self._result(each, operands) for each in own.results]
        return own.container(results) if own.container else results[0] if results else own.answer

    def kernel(self, proceed: Any, name: str, arguments: Any, values: list[Any]) -> Any:
        if (own := self._passed(name)) is None:
            return proceed(name, *arguments)
        if own.count is None:
            return None
        return self._memory.table[own.count.slot] if self._memory else own.count.value

    def _passed(self, name: str) -> Operation | None:
        if self._next == len(self._done):
            return None
        own, self._next = self._done[self._next], self._next + 1
        if own.name != name:
            raise Diverged(f"a tape has {own.name} where its source now has {name}")
        return own

    def _result(self, result: Span | int | None, operands: list[Tensor]) -> Tensor | None:
        if not isinstance(result, Span):
            return None if result is None else operands[result]
        buffer, _, shape, strides, dtype = result
        if self._memory is not None and buffer.died > len(self._done):
            storage = self._memory.storage_of(buffer)
            self.kept.append((buffer, storage))
        else:
            storage = torch.UntypedStorage(buffer.nbytes)
            storage = storage if self._memory else storage.fill_(0)  # type: ignore[attr-defined]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


class Diverged(BaseException):
    """A fault of ours. No fallback may catch it, since it would compute on missing values."""
