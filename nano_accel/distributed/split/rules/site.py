"""What a sharding rule is given. It runs once for each set of shapes and options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.distributed.split.operation import Axis, Mode, Operation, Slot
from nano_accel.graph.nodes import Call, Meta
from nano_accel.graph.rules import Signature, miniatures, signature
from nano_accel.system import pytree, torch_private

# It takes the site, and then the function's own arguments, and gives the axes. None, or any
# exception, leaves the call to PyTorch, so that an error comes from the user's line.
Rule = Callable[..., Sequence[Axis] | None]


class Site:
    """A call of a torch function, with a fake tensor in place of each of its own."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        name, self._weights = function.__name__, set[int]()
        is_named_so = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        self.in_place = (is_named_so and name != "__invert__") or bool(kwargs.get("inplace"))
        self.function = function
        self.args, self.kwargs = pytree.map_tensors(self._faked, (args, kwargs))
        self.tensors = pytree.operands(self.args, self.kwargs)
        # What the workers call. A rule may put another function in its place.
        self.runs = function, self.args, self.kwargs
        # As in `Operation` and in `Signature`.
        self.kind, self.starts, self.macs = "other", False, 0
        self.writes: Sequence[Tensor] = ()
        self._saved: list[Tensor] = []
        self._strides: tuple[int, ...] | None = None
        self.prepare: Callable[..., list[Tensor] | None] | None = None

    def _faked(self, tensor: Tensor) -> Tensor:
        with torch_private.unobserved():
            meta = Meta.of(tensor)
            if meta.requires_grad and tensor.is_inference():
                raise TypeError("it can't be saved for backward")
        own = fake(meta)
        if isinstance(tensor, nn.Parameter):
            self._weights.add(id(own))
        return own

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights

    @functools.cached_property
    def result(self) -> Any:
        with miniatures.noting_saved() as self._saved:
            return self.function(*self.args, **self.kwargs)

    @property
    def outputs(self) -> list[Tensor]:
        return [self.result] if isinstance(self.result, Tensor) else [*self.result]

    @property
    def operands(self) -> list[Tensor]:
        """Those that `prepare` draws come last."""
        found = pytree.operands(*self.runs[1:])
        return sorted(found, key=lambda each: not any(each is own for own in self.tensors))

    def call_instead(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self.runs = function, args, kwargs

    def ask_for_strides(self, whole: int = 0) -> None:
        """For a function whose CPU kernel may lay its result out otherwise than its fake one does.

        It works on the last `whole` dimensions.
        """
        if isinstance(self.result, Tensor) and not self.in_place:
            function = signature.Site(self.function, self.args, self.kwargs, ()).bound()
            with torch_private.unobserved():
                given = function, self.tensors, self.result.shape, whole, self.result.dtype
                self._strides = miniatures.asked(*given)[0].strides

    def axis(self, dims: Mapping[Tensor | None, int], *outputs: int) -> Axis:
        """An operand that is broadcast along it is needed whole."""
        length, places = self.outputs[0].shape[outputs[0]], {id(t): d for t, d in dims.items()}
        own = ((each, places.get(id(each), -1)) for each in self.operands)
        operands = (dim if dim >= 0 and each.shape[dim] == length else None for each, dim in own)
        return Axis(tuple(operands), outputs + outputs[-1:] * (len(self.outputs) - len(outputs)))

    def aligned(self, *tensors: Tensor | None, but: Collection[int] = ()) -> list[Axis]:
        """Each of the result's dimensions but those, with these operands aligned at their ends."""
        rank = self.outputs[0].dim()
        given = [each for each in tensors or self.operands if each is not None]
        return [
            self.axis({each: dim - rank + each.dim() for each in given}, dim)
            for dim in range(rank)
            if dim not in but and dim - rank not in but
        ]

    def signatures(self, axes: Sequence[Axis], size: int) -> Signature | list[Signature]:
        operands, (function, *arguments) = self.operands, self.runs
        if not all(each.numel() and each.device.type == "cpu" for each in operands + self.outputs):
            raise TypeError("it is empty, or on another device")
        places = {id(each): place for place, each in enumerate(operands)}
        args, kwargs = pytree.map_tensors(lambda each: Slot(places[id(each)]), arguments)
        outputs = [*map(Meta.of, self.outputs)]
        if self._strides is not None:
            outputs[0] = outputs[0]._replace(strides=self._strides)
        operation = Operation(
            function,
            args,
            kwargs,
            Mode.now(),
            tuple(map(Meta.of, operands)),
            tuple(outputs),
            axes,
            self.kind,
            not self.in_place and torch_private.are_aliases(self.outputs[0], operands[0]),
            self.in_place,
            [places[id(each)] for each in self.writes],
            self.starts,
            self.macs,
            [n for n in miniatures.places_of(self._saved, operands, self.outputs[0]) if n >= 0],
        )
        own = {id(each): place for place, each in enumerate(self.tensors)}
        given = [own[id(each)] for each in operands if id(each) in own]
        starts = operation.starting(size, 0) is not None
        found = [
            Signature(_call(operation, place, saves), given, starts, self.in_place, self.prepare)
            for place, output in enumerate(self.outputs)
            for saves in [miniatures.places_of(self._saved, operands, output)]
        ]
        return found[0] if isinstance(self.result, Tensor) else found


def _call(operation: Operation, place: int, saves: list[int]) -> Call:
    return Call(
        operation.kind,
        operation.function.__name__,
        operation.outputs[place],
        operation,
        {"place": place},
        saves,
        operation.writes,
        is_view=operation.is_view,
    )


def fake(meta: Meta) -> Tensor:
    """It is no leaf, so it may be changed in place."""
    own = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="cpu")
    if not (meta.requires_grad and torch.is_grad_enabled()):
        return own
    return _Inner.apply(torch.empty((), device="cpu", requires_grad=True), [own])


class _Inner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, own: list[Tensor]) -> Tensor:
        return own.pop()


def dims_of(given: Any, rank: int) -> list[int]:
    """None, or an empty list, stands for all."""
    found = [given] if isinstance(given, int) else given or range(rank)
    return [dim % rank for dim in found]
