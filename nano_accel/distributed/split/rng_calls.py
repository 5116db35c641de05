"""RNG calls inside a model: each worker generates for the whole batch, and keeps its shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split.rows import Layout, Rows, stride_order
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.ops import dropout
from nano_accel.system import pytree, torch_private


class RngCall(NamedTuple):
    """One random operator. Without a layout it does not depend on the batch."""

    operator: Any
    order: tuple[int, ...]
    own_generator: bool
    layout: Layout | None = None


def _size_index(operator: Any) -> int | None:
    names = torch_private.argument_names(operator)
    return names.index("size") if "size" in names else None


def _template(operator: Any, args: Args) -> Any:
    """The size or the tensor that gives the result its shape."""
    place = _size_index(operator)
    if place is not None:
        return args[place]
    return next((value for value in args if isinstance(value, Tensor)), ())


def _shape(template: Any) -> tuple[int, ...]:
    return tuple(template.shape if isinstance(template, Tensor) else template)


class Recorder(torch_private.DispatchMode):
    """Records the RNG calls that really advance a generator, with their shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[RngCall, tuple[int, ...]]] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        given = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.Generator)]
        generator = given[0] if given else torch.default_generator
        before = generator.get_state()
        result = operator(*args, **kwargs)
        if not torch.equal(before, generator.get_state()):
            template = _template(operator, args)
            order = stride_order(template) if isinstance(template, Tensor) else ()
            self.seen.append((RngCall(operator, order, bool(given)), _shape(template)))
        return result


class FullBatchRng(torch_private.DispatchMode):
    """Makes one torch function's planned RNG calls for the whole batch, and keeps the shard."""

    def __init__(self, rows: Rows, planned: Sequence[RngCall]) -> None:
        super().__init__()
        self.rows, self.planned = rows, list(planned)
        self._made = 0

    def layout(self, index: int, shape: tuple[int, ...]) -> Layout | None:
        return self.planned[index].layout

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        index = self._made
        if index == len(self.planned) or self.planned[index].operator != operator:
            if any(call.operator == operator for call in self.planned):
                raise RuntimeError("it makes more RNG calls than when it was checked")
            return operator(*args, **kwargs)
        self._made += 1
        shape = _shape(_template(operator, args))
        layout = self.layout(index, shape)
        if layout is None:
            return operator(*args, **kwargs)
        return self._for_whole_batch(
            operator, args, kwargs, shape, layout, self.planned[index].order
        )

    def _for_whole_batch(
        self, operator: Any, args: Args, kwargs: Kwargs, shape: Any, layout: Layout, order: Any
    ) -> Any:
        rows, name = self.rows, operator.__name__.split(".")[0]
        whole_shape, size_index = rows.whole_shape(shape, layout), _size_index(operator)
        in_place = name.endswith("_")

        def widen(place: int, value: Any) -> Any:
            if place == size_index:
                return whole_shape
            if place == 0 and (in_place or name.endswith("_like")):
                return torch.empty_permuted(whole_shape, order, dtype=value.dtype)
            if isinstance(value, Tensor) and value.shape == shape:
                return rows.join(value, layout, order)
            return value

        if operator is torch.ops.aten.bernoulli_.float and len(args) == 2 and not kwargs:
            operator = dropout.bernoulli_
        whole = operator(*(widen(place, value) for place, value in enumerate(args)), **kwargs)
        if in_place:
            return args[0].copy_(rows.take(whole, layout))
        return pytree.map_tensors(lambda tensor: rows.take(tensor, layout).clone(), whole)


class LayoutInference(FullBatchRng):
    """Finds each RNG call's layout from its shapes here and in the whole call."""

    def __init__(
        self,
        rows: Rows,
        seen: Sequence[tuple[RngCall, tuple[int, ...]]],
        operands: dict[tuple[int, ...], Layout],
    ) -> None:
        super().__init__(rows, [call for call, _ in seen])
        self._whole_shapes = [shape for _, shape in seen]
        self._operands = operands

    def layout(self, index: int, shape: tuple[int, ...]) -> Layout | None:
        possible = self.rows.layouts(shape, self._whole_shapes[index])
        like_operand = self._operands.get(shape)
        found = like_operand if like_operand in possible else next(iter(possible), None)
        self.planned[index] = self.planned[index]._replace(layout=found)
        return found
