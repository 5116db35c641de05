"""How each node of a rewritten graph is computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import Call, Node
from nano_accel.ops import convolution, layouts, linear
from nano_accel.ops.candidates import Candidates
from nano_accel.ops.cross_entropy import CrossEntropy
from nano_accel.ops.epilogue import Epilogue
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

    # Given an operator's candidates, the result of the fastest. None if that is PyTorch's.
    fastest: Callable[[str, Candidates | None], Tensor | None]
    # Counts an operator for the report.
    note: Callable[[str], None]
    on_fallback: OnFallback

    def track(self, *tensors: Tensor) -> None:
        """Is told of the tensors, besides its result, in which a step may have skipped rows."""


Step = Callable[..., Tensor]


def step_for(node: Node) -> Step | None:
    """It takes a context, the live rows, and the operands. None leaves the node to `call.plain`."""
    call = node.call
    assert call is not None
    if call.kind == "fused":
        return _fused(node, call.options["kernel"], call.options["operator"])
    if call.kind == "cross_entropy":
        return _fused(node, CrossEntropy(*call.options["settings"]), call.kind)
    if "whole" in call.options:
        return functools.partial(
            _part, (node.inputs[0], call.options["whole"]), call.options["place"]
        )
    return functools.partial(_STEPS[call.kind], call) if call.kind in _STEPS else None


def _fused(node: Node, kernel: Kernel, operator: str) -> Step:
    assert node.call is not None
    guarded = (
        n for n, each in enumerate(node.inputs) if each.base.is_held and n in node.call.saves
    )
    saves_output = node.is_held and node.is_saved
    fusion = Fusion(operator, kernel, node.call.plain, {*kernel.saves, *guarded}, saves_output)

    def run(context: Context, rows: LiveRows | None, *operands: Tensor) -> Tensor:
        ready = context.parts.pop(node, None)
        forward = fusion.run(operands, rows, context.keeps, context.on_fallback, ready)
        context.note(operator)
        context.track(*forward.kept)
        return forward.output

    return run


def _part(key: Any, place: int, context: Context, rows: Any, x: Tensor) -> Tensor:
    if key not in context.parts:
        context.parts[key] = [*key[1](x)]
    part, context.parts[key][place] = context.parts[key][place], None
    return key[1](x)[place] if part is None else part


def _linear(
    call: Call, context: Context, rows: LiveRows | None, x: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    weight, shape = weight.t() if call.options["transposed"] else weight, call.output.shape
    user, place = call.options.get("epilogue", (None, 0))
    epilogue = None
    if user is not None and context.rows.get(user) is rows:
        others = {n: context.values[each] for n, each in enumerate(user.inputs) if n != place}
        epilogue = Epilogue(user.options["kernel"], place, others, rows)
    if rows is None or min(weight.shape) < 2:
        output = context.fastest("matmul", linear.candidates_with(epilogue, x, weight, bias))
        output = F.linear(x, weight, bias) if output is None else output
    else:
        x = x.reshape(-1, x.shape[-1]).contiguous()
        found = context.fastest(
            "matmul", linear.candidates_for_rows(epilogue, x, weight, bias, rows)
        )
        assert found is not None
        output = torch_private.unsafe_view(found, shape)
    context.track(x)
    if epilogue is not None:
        context.parts[user] = epilogue.result_for(output)
    return output


def _convolution(
    call: Call, context: Context, rows: Any, x: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    settings, margins, is_flat = call.options["settings"], call.options.get("margins"), x.dim() == 3
    source = x
    x = copy = layouts.channels_last(source)
    if is_flat:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    if x.shape[1] == 1:  # only its strides tell PyTorch that the result is to be NHWC
        x = x.squeeze(1).unsqueeze(-1).movedim(-1, 1)
    if call.options["transposed"]:
        candidates = convolution.transposed_candidates(x, weight, bias, **settings)
    else:
        candidates = convolution.candidates(x, weight, bias, **settings, margins=margins)
    output = context.fastest("convolution", candidates)
    if output is None:
        plain = F.conv_transpose2d if call.options["transposed"] else F.conv2d
        weight = layouts.with_contiguous_gradient(weight)
        output = plain(F.pad(x, margins) if margins else x, weight, bias, **settings)
    context.note("channels_last")
    output = layouts.following(output, source, copy)
    return output.squeeze(2) if is_flat else output


def _pooling(call: Call, context: Context, rows: Any, x: Tensor) -> Tensor:
    output = context.fastest("pooling", call.options["candidates"](x))
    return call.plain(x) if output is None else output


def _native(call: Call, context: Context, rows: Any, *operands: Tensor) -> Tensor:
    output = call.options["run"](*operands)
    context.note(call.options["operator"])
    return output


_STEPS: dict[str, Step] = {
    "linear": _linear,
    "convolution": _convolution,
    "pooling": _pooling,
    "native": _native,
}


def as_promised(node: Node, value: Tensor, operands: list[Tensor]) -> Tensor:
    """For a value that the user can reach: it has plain's strides, and memory of its own."""
    address = torch_private.storage_address(value)
    is_own = all(torch_private.storage_address(each) != address for each in operands)
    if is_own and value.stride() == node.meta.strides and torch_private.base_of(value) is None:
        return value
    return _Promised.apply(value, node.meta.strides, node.is_saved)


class _Promised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, strides: tuple[int, ...], is_saved: bool) -> Tensor:
        copy = value.new_empty_strided(value.shape, strides).copy_(value)
        ctx.save_for_backward(*[copy] * is_saved)  # so that a change to it raises, as in plain
        return copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors
        return grad, None, None
