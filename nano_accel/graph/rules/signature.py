"""What a rule is given, and what it gives. A rule runs once for each set of shapes and options."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call
from nano_accel.graph.rules.miniatures import Known, asked
from nano_accel.system import pytree

_MACS_FOR_A_VALUE = 64


@dataclasses.dataclass
class Signature:
    call: Call
    # Where the call's operands are among the function's tensors.
    places: Sequence[int]
    # Whether it is large enough to start a graph, when none of its operands is deferred.
    starts: bool = False
    # Whether the result takes the first operand's place.
    in_place: bool = False
    # Runs as the call is recorded, on the operands. It draws the further ones that it gives, or
    # gives None if PyTorch must run the call after all, as for an index that is out of range.
    # One that draws does not read its operands.
    prepare: Callable[..., list[Tensor] | None] | None = None
    # Whether PyTorch refuses its mix of dtypes, so that our autocast would try again in float32.
    is_retried: bool = False
    # The torch function itself, under the autocast that it was called in, of all its tensors.
    original: Callable[..., Any] | None = None

    @functools.cached_property
    def values(self) -> int:
        """Of its result. A product's arithmetic counts as further ones."""
        return self.call.output.numel + self.call.options.get("macs", 0) // _MACS_FOR_A_VALUE


# A function that returns its first argument.
SAME: Any = object()


class Site:
    """A call of a torch function, with a tensor on the meta device in place of each of its own."""

    def __init__(self, function: Any, args: Any, kwargs: Any, passes: Collection[str]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.tensors = pytree.operands(args, kwargs)
        # The names of the operators whose passes are on.
        self.passes = passes

    def signature(self, call: Call, operands: Sequence[Tensor], **options: Any) -> Signature:
        places = {id(each): place for place, each in enumerate(self.tensors)}
        return Signature(call, [places[id(each)] for each in operands], **options)

    def known(self) -> Known:
        """As `bound`, for `asked`. Its key tells 1 from 1.0 and from True."""
        options = pytree.map_tensors(lambda _: Tensor, (self.args, self.kwargs))
        return Known((self.function, repr(options)), self.bound())

    def bound(self, function: Any = None, without: Collection[str] = ()) -> Callable[..., Any]:
        """The function of the tensors alone."""
        function, args = function or self.function, self.args
        kwargs = {name: value for name, value in self.kwargs.items() if name not in without}
        leading = len(self.tensors)
        if all(isinstance(each, Tensor) for each in args[:leading]) and leading <= len(args):
            rest = args[leading:]
            return lambda *tensors: function(*tensors, *rest, **kwargs)

        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            own_args, own_kwargs = pytree.map_tensors(lambda _: next(given), (args, kwargs))
            return function(*own_args, **own_kwargs)

        return call


# It takes the site, and then the function's own arguments. None, or any exception, leaves the call
# to PyTorch, so that an error comes from the user's line.
Rule = Callable[..., Any]


def spelled(names: str, owners: Sequence[Any] = (torch, Tensor, F)) -> list[Any]:
    return [
        getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)
    ]


def learns(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in tensors
    )


def are_floats(*tensors: Any) -> bool:
    return all(each is None or (each.dtype is torch.float32 and each.numel()) for each in tensors)


def in_range(index: Tensor, count: int) -> list[Tensor] | None:
    """For `Signature.prepare`."""
    low, high = index.aminmax()
    return [] if int(low) >= 0 and int(high) < count else None


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    found = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(reversed(shape), 1):
            if 1 != size != found[-dim] != 1:
                raise ValueError("they can't be broadcast")
            found[-dim] = max(size, found[-dim])
    return tuple(found)


def other(site: Site, shape: Sequence[int] | None = None, whole: int = 0) -> Signature:
    """For a function that PyTorch runs, later and in whatever layout its operands then have."""
    meta, saves = asked(site.known(), site.tensors, shape, whole)
    call = Call("other", site.function.__name__, meta, site.bound(), saves=saves)
    return site.signature(call, site.tensors)
