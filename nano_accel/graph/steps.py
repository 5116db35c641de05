"""How each node of a rewritten graph is computed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call, Node
from nano_accel.ops import arithmetic, convolution, layouts, linear, volumes
from nano_accel.ops.candidates import Candidates, Fastest, Implementation, Offer
from nano_accel.ops.cross_entropy import CrossEntropy
from nano_accel.ops.epilogue import Epilogue
from nano_accel.ops.fused_norm import FusedNorm
from nano_accel.ops.fusion import Fusion, Kernel, OnFallback
from nano_accel.ops.rows import LiveRows
from nano_accel.system import torch_private


class Context(Protocol):
    """What a step needs from the run that it is in."""

    # Whether a step must make what its backward would need, even where there is no autograd.
    keeps: bool
    # What a step leaves for a later one: a split's other parts, or an epilogue's result.
    parts: dict[Any, Any]
    values: dict[Node, Tensor]
    rows: Mapping[Node, LiveRows]
    # The values that nothing will read, in a run that is only for what autograd saves.
    unread: Collection[Node]

    fastest: Fastest
    # Counts an operator for the report.
    note: Callable[[str], None]
    on_fallback: OnFallback

    def track(self, *tensors: Tensor) -> None:
        """Is told of the tensors, besides its result, in which a step may have skipped rows."""


Step = Callable[..., Tensor]


def step_for(node: Node) -> Step | None:
    """It takes a context, the live rows, and the operands. None leaves the node to `call.plain`."""
    assert node.call is not None
    step = _own_step(node, node.call)
    if step and node.call.is_lowered:
        step = functools.partial(arithmetic.lowered, step)
    if any(each.options.get("is_followed") for each in node.inputs):
        step = functools.partial(_following, node, step)
    return step


def _following(node: Node, step: Step | None, context: Context, rows: Any, *given: Tensor) -> Any:
    """For one that saves float32 copies of the user's bf16 tensors."""
    assert node.call is not None
    output = step(context, rows, *given) if step else node.call.plain(*given)
    for each, copy in zip(node.inputs, given, strict=True):
        if each.options.get("is_followed"):
            layouts.following(output, context.parts[each], copy)
    return output


def _own_step(node: Node, call: Call) -> Step | None:
    if call.kind == "fused":
        return _fused(node, call.options["kernel"], call.options["operator"])
    if call.kind == "cross_entropy":
        return _fused(node, CrossEntropy(*call.options["settings"]), call.kind)
    if "whole" in call.options:
        return functools.partial(
            _part, (node.inputs[0], call.options["whole"]), call.options["place"]
        )
    return functools.partial(_STEPS[call.kind], node) if call.kind in _STEPS else None


def _fused(node: Node, kernel: Kernel, operator: str) -> Step:
    assert node.call is not None
    guarded = [
        n for n, each in enumerate(node.inputs) if each.base.is_held and n in node.call.saves
    ]
    saves, saves_output = {*kernel.saves, *guarded}, node.is_held and node.is_saved
    watched = [place for place in guarded if place not in kernel.writes]
    fusion = Fusion(operator, kernel, node.call.plain, saves, saves_output, watched)
    # A norm reads its input with the channels last.
    image = kernel.norm.x if isinstance(kernel, FusedNorm) else None

    def run(context: Context, rows: LiveRows | None, *given: Tensor) -> Tensor:
        ready, operands = context.parts.pop(node, None), [*given]
        if image is not None:
            operands[image] = layouts.channels_last(given[image])
        forward = fusion.run(operands, rows, context.keeps, context.on_fallback, ready)
        if image is not None and image in watched:
            layouts.following(forward.output, given[image], operands[image])
        context.note(operator)
        context.track(*forward.kept, *forward.snapshots)
        return forward.output

    return run


def _part(key: Any, place: int, context: Context, rows: Any, x: Tensor) -> Tensor:
    if key not in context.parts:
        context.parts[key] = [*key[1](x)]
    part, context.parts[key][place] = context.parts[key][place], None
    return key[1](x)[place] if part is None else part


def _fastest(
    context: Context, operator: str, node: Node, offer: Offer, x: Tensor, *more: Any
) -> Implementation | None:
    """Layers of one shape share their `call.plain`. `more` is what else the offer depends on."""
    kind = x.stride(), x.dtype, torch.is_grad_enabled(), more
    return context.fastest(operator, node.call.plain, kind, offer)  # type: ignore[union-attr]


def _linear(
    node: Node, context: Context, rows: LiveRows | None, x: Tensor, matrix: Tensor, bias: Any = None
) -> Tensor:
    options, epilogue, is_own = node.options, None, not node.inputs[0].base.is_held
    weight = matrix.t() if options["transposed"] else matrix
    user, place = options.get("epilogue", (None, 0))
    if user is not None and context.rows.get(user) is rows:
        others = {n: context.values[each] for n, each in enumerate(user.inputs) if n != place}
        epilogue = Epilogue(user.options["kernel"], place, others, rows)
    kind = weight.stride(), weight.dtype
    more = {"epilogue": epilogue, "is_own": is_own, "only_saves": node in context.unread}
    if (rows is None and not layouts.is_bf16(weight)) or min(weight.shape) < 2:
        way = _fastest(context, "matmul", node, lambda: linear.candidates(x, weight, bias), x, kind)
        output = way and way(x, weight, bias, **more)
    else:
        is_whole = x.dim() == 2 or (is_own and x.is_contiguous())
        x = flat = x if is_whole else x.reshape(-1, x.shape[-1])
        if not flat.is_contiguous():
            x = layouts.Relaid.apply(flat, Tensor.contiguous)
        offer = functools.partial(linear.candidates_for_rows, x, weight, bias, rows)
        way = _fastest(
            context,
            "matmul",
            node,
            offer,
            x,
            kind,
            rows and linear.class_of(rows, weight),
            "listed",
        )
        if way is None:
            return node.call.plain(x, matrix, bias).view(node.meta.shape)  # type: ignore[union-attr]
        output = way(x, weight, bias, rows=rows, **more)
        if not is_own:
            layouts.following(output, flat, x)
        output = output if is_whole else torch_private.unsafe_view(output, node.meta.shape)
    saves_matrix = options["saves_matrix"]
    if output is None:
        output = linear.with_matrix(x, matrix, bias) if saves_matrix else F.linear(x, weight, bias)
    elif saves_matrix and node.inputs[1].is_held:
        layouts.follow_view(output, matrix, weight, Tensor.t)
    context.track(x)
    if epilogue is not None:
        context.parts[user] = epilogue.result_for(output)
    return output


def _convolution(
    node: Node, context: Context, rows: Any, source: Tensor, filters: Tensor, bias: Any = None
) -> Tensor:
    options, is_flat = node.options, source.dim() == 3
    settings, margins = options["settings"], options.get("margins")
    x = copy = layouts.channels_last(source)
    x, weight = (_as_2d(x), _as_2d(filters)) if is_flat else (x, filters)
    if x.shape[1] == 1:  # only its strides tell PyTorch that the result is to be NHWC
        x = x.squeeze(1).unsqueeze(-1).movedim(-1, 1)

    def offer() -> Candidates | None:
        if x.dim() == 5:
            return volumes.candidates(x, weight, bias, **settings)
        if options["transposed"]:
            return convolution.transposed_candidates(x, weight, bias, **settings)
        return convolution.candidates(x, weight, bias, **settings, margins=margins)

    with _autocast_for(x):
        if way := _fastest(context, "convolution", node, offer, x, x.shape, margins):
            output = way(x, weight, bias)
        else:
            plain = _CONVOLUTIONS[x.dim(), options["transposed"]]
            weight = layouts.with_contiguous_gradient(weight)
            output = plain(F.pad(x, margins) if margins else x, weight, bias, **settings)
    context.note("channels_last")
    if node.inputs[0].base.is_held:
        layouts.following(output, source, copy)
    if node.inputs[1].is_held:
        layouts.follow_view(output, filters, weight, _as_2d if is_flat else Tensor.detach)
    return output.squeeze(2) if is_flat else output


def _as_2d(row: Tensor) -> Tensor:
    return row.unsqueeze(2)


def _autocast_for(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if layouts.is_bf16(x):
        return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
    return contextlib.nullcontext()


def _pooling(node: Node, context: Context, rows: Any, x: Tensor) -> Tensor:
    assert node.call is not None
    found = node.options["candidates"](x)
    way = found and _fastest(context, "pooling", node, lambda: found, x)
    return way(*found.operands) if way else node.call.plain(x)


def _cast(node: Node, context: Context, rows: Any, x: Tensor) -> Tensor:
    assert node.call is not None
    if node.options.get("is_followed"):
        context.parts[node] = x
    return node.call.plain(x)


def _native(node: Node, context: Context, rows: Any, *operands: Tensor) -> Tensor:
    output = node.options["run"](*operands)
    context.note(node.options["operator"])
    return output


# By the input's dimensions, and whether it is transposed.
_CONVOLUTIONS: dict[tuple[int, bool], Step] = {
    (4, False): F.conv2d,
    (4, True): F.conv_transpose2d,
    (5, False): F.conv3d,
    (5, True): F.conv_transpose3d,
}
_STEPS: dict[str, Step] = {
    "linear": _linear,
    "convolution": _convolution,
    "pooling": _pooling,
    "native": _native,
    "cast": _cast,
}
