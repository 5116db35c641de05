"""Records which torch function reads which one's result, in one call of a model."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nano_accel.system import pytree

# Other functions that give no tensor, such as `tolist`, read the values.
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"}
_METADATA |= {"__get__", "ndimension"}


@dataclasses.dataclass(eq=False)
class Call:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    # A layer's input as it was then. Later functions may change it in place.
    seen: Tensor | None
    shape: torch.Size | None = None
    readers: list[Call] = dataclasses.field(default_factory=list)
    is_output: bool = False

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)


class Dataflow(TorchFunctionMode):
    """`uses` has the calls that read each parameter or buffer, by its id."""

    def __init__(self, run: Callable[[], Any], layers: frozenset[str]) -> None:
        super().__init__()
        self.uses: dict[int, list[Call]] = collections.defaultdict(list)
        self._layers = layers
        self._makers: dict[int, tuple[Tensor, Call]] = {}  # the tensor keeps its id its own
        with self:
            result = run()
        self.outputs = pytree.tensors(result, objects=True)
        for tensor in self.outputs:
            if id(tensor) in self._makers:
                self._makers[id(tensor)][1].is_output = True

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "a function")
        inputs = pytree.tensors((args, kwargs))
        seen = inputs[0].clone() if name in self._layers else None
        result = function(*args, **kwargs)
        made = pytree.tensors(result)
        if made or name not in _METADATA:
            call = Call(name, args, kwargs, inputs, seen, made[0].shape if made else None)
            for tensor in inputs:
                maker = self._makers.get(id(tensor))
                (maker[1].readers if maker else self.uses[id(tensor)]).append(call)
            self._makers.update((id(tensor), (tensor, call)) for tensor in made)
        return result
