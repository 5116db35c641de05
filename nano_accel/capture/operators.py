"""Turns the ATen operators that a torch function or a backward pass runs into nodes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.ir.nodes import Buffer, Node, Number, Opaque, View
from nano_accel.ops import lowerings
from nano_accel.runtime import memory
from nano_accel.runtime.routine import Routine
from nano_accel.runtime.traceable import ALLOCATIONS, Untraceable, require_ordinary
from nano_accel.system import native_library, torch_private
from nano_accel.transforms import fusion

# On larger tensors, PyTorch's overhead is a small part of a step, and a plan's memory is not.
MOST_VALUES = 1 << 20
# The first two take lists or lengths. The others have another gradient at a NaN under a mode.
_REFUSED = "_foreach", "_pack_padded", "prod", "cumprod"
_KERNELS = "lstm_forward", "lstm_backward", "gru_forward", "gru_backward"
# Parts of the names of the operators on which our other kernels can gain more than a plan does.
_HEAVY = "conv", "rnn", "attention"


class Operators(torch_private.DispatchMode):
    def __init__(self, buffers: list[Buffer], takes_heavy: bool) -> None:
        super().__init__()
        self.buffers, self._takes_heavy = buffers, takes_heavy
        # The next buffer's number. It is an old one while a known call is run again.
        self.count = len(buffers)
        self.is_ending = False
        # Since `take`: the nodes, and the buffers that operators have made, taken, and written to.
        self.nodes: list[Node] = []
        self.created: list[int] = []
        self.read: set[int] = set()
        self.updated: set[int] = set()
        # By the values that stand for them, which no other number has.
        self.numbers: dict[float, Number] = {}
        self._of_storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._storages: dict[int, weakref.ref[Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state = torch.get_rng_state()
        try:
            with self, native_library.intercepted(self._note_kernel):
                yield
        finally:
            torch.set_rng_state(state)

    def routine(self, nodes: list[Node], made: range) -> Routine:
        own = fusion.fused(nodes, self.buffers) if len(nodes) > 1 else nodes
        return Routine(own, self.buffers, made)

    def take(self) -> list[Node]:
        nodes, self.nodes, self.created, self.read, self.updated = self.nodes, [], [], set(), set()
        return nodes

    def add(self, tensor: Tensor, **fields: Any) -> int:
        """A buffer for the tensor's storage."""
        storage = tensor.untyped_storage()
        number = self.new(Buffer(storage.nbytes() // tensor.itemsize, tensor.dtype, **fields))
        self._of_storages[storage], self._storages[number] = number, weakref.ref(storage)
        return number

    def new(self, buffer: Buffer) -> int:
        is_large = buffer.numel > MOST_VALUES and buffer.dtype is not torch.uint8  # a workspace
        if is_large or self.count == memory.MOST_BUFFERS:
            raise Untraceable("it is too large to gain")
        if self.count == len(self.buffers):
            self.buffers.append(buffer)
        self.count += 1
        return self.count - 1

    def is_alive(self, number: int) -> bool:
        """Whether anything still has a tensor in that buffer."""
        return self._storages[number]() is not None

    def view(self, tensor: Tensor) -> View:
        require_ordinary(tensor)
        storage = tensor.untyped_storage()
        if (number := self._of_storages.get(storage)) is None:
            raise Untraceable("a function uses a tensor that it was not given")
        buffer, dtype = self.buffers[number], tensor.dtype
        if buffer.dtype is not dtype or buffer.nbytes != storage.nbytes():
            raise Untraceable("a tensor changes its size or its dtype in place")
        return View(number, tensor.storage_offset(), (*tensor.shape,), tensor.stride(), dtype)  # type: ignore[arg-type]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, facts = kwargs or {}, _facts(operator)
        name = facts.name
        if (
            facts.is_dynamic and self.is_ending
        ):  # in forward, another shape is only a call that differs
            raise Untraceable(f"its backward pass has {name}, whose shape depends on values")
        if name == "lift_fresh":  # a tensor of Python's numbers
            self.add(args[0], constant=args[0].flatten().clone())
        elif operator.is_view:
            self.read.add(self.view(args[0]).buffer)
            return operator(*args, **kwargs)
        given = [*map(self._argument, args)], {n: self._argument(v) for n, v in kwargs.items()}
        node = Opaque(name, torch_private.bare(operator), *given, facts.is_random)
        self.read.update(each.buffer for each in node.reads)
        found = operator(*args, **kwargs)
        outputs = found if isinstance(found, (tuple, list)) else (found,)
        if not all(each is None or isinstance(each, Tensor) for each in outputs):
            raise Untraceable(f"{name} reads a value inside a function")
        for each in outputs:
            is_new = each is not None and each.untyped_storage() not in self._of_storages
            if is_new:
                self.created.append(self.add(each))
            node.results.append(self.view(each) if is_new else None)
        node.updated = [self.view(args[place]) for place in _written(operator, name, args)]
        self.updated.update(each.buffer for each in node.updated)
        if found is None:  # it checks values, as after a factorisation
            self.nodes.append(node)
        elif node.writes and name not in ALLOCATIONS:
            self.emit(node)
        return found

    def emit(self, node: Opaque) -> None:
        """The operator's lowering, or else the operator."""
        builder = lowerings.Builder(node.results if any(node.results) else node.updated, self.new)
        is_lowered = lowerings.lowered(node.name.removesuffix("_"), builder, node.args, node.kwargs)
        if not (is_lowered or self._takes_heavy) and any(each in node.name for each in _HEAVY):
            raise Untraceable(f"our other kernels gain more on its {node.name}")
        self.nodes += builder.nodes if is_lowered else [node]

    def _note_kernel(self, proceed: Any, name: str, *arguments: Any) -> Any:
        """One of ours, which no dispatcher sees. It may write to any of its tensors."""
        if name in _KERNELS:
            node = Opaque(
                name, functools.partial(native_library.call, name), self._argument(arguments), {}
            )
            node.results, node.updated = [None], node.reads
            self.nodes.append(node)
        return proceed(name, *arguments)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, (tuple, list)):
            return [*map(self._argument, value)]
        if isinstance(value, torch.Generator):
            raise Untraceable("it draws from a generator of its own")
        return self.numbers.get(value, value) if type(value) is float else value


class _Facts(NamedTuple):
    name: str
    # Whether the shape of a result depends on values.
    is_dynamic: bool
    is_random: bool


@functools.cache
def _facts(operator: Any) -> _Facts:
    name, tags = torch_private.operator_name(operator), operator.tags
    if "::" in name or name.startswith(_REFUSED):
        raise Untraceable(f"a plan can't hold {name}")
    is_dynamic = torch.Tag.dynamic_output_shape in tags and name != "index"
    return _Facts(name, is_dynamic, torch.Tag.nondeterministic_seeded in tags)


_declared = functools.cache(torch_private.written_arguments)


def _written(operator: Any, name: str, args: Any) -> list[int]:
    if name == "native_batch_norm":  # its schema does not say so
        return [place for place in (3, 4) if args[5] and args[place] is not None]
    places = [place for place, _ in _declared(operator)]
    if any(place >= len(args) or not isinstance(args[place], Tensor) for place in places):
        raise Untraceable(f"{name} writes to its `out`")
    # An operator such as `squeeze_` changes only how a tensor lies.
    return [] if places and torch.Tag.inplace_view in operator.tags else places
