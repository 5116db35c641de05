"""What the LSTM and the GRU share: their arguments, their layers, and one layer's gradient.

One direction of a layer is one native call each way. csrc/rnn has the method.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Implementation, are_plain
from nano_accel.ops.dropout import dropped
from nano_accel.ops.fallback import recomputed
from nano_accel.system import native_library


class Cell(NamedTuple):
    name: str
    function: Callable[..., Any]
    gates: int
    states: int


LSTM = Cell("lstm", torch.lstm, gates=4, states=2)
GRU = Cell("gru", torch.gru, gates=3, states=1)


class Call(NamedTuple):
    """The arguments of `torch.lstm` or `torch.gru`, with or without packed sequences."""

    cell: Cell
    tensors: tuple[Tensor, ...]  # the input, the first states, and the weights
    batch_sizes: Tensor | None
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    directions: int
    batch_first: bool
    steps: int
    batch: int
    inputs: int
    width: int


def parsed(cell: Cell, arguments: Sequence[Any]) -> Call | None:
    """None for a call that is wrong, empty or unusual, or that has a projection."""
    if len(arguments) != 9:
        return None
    if isinstance(arguments[3], bool):
        (x, hx, weights, *options, batch_first), batch_sizes = arguments, None
    else:
        (x, batch_sizes, hx, weights, *options), batch_first = arguments, False
    has_biases, layers, dropout, train, bidirectional = options
    states = tuple(hx) if cell is LSTM else (hx,)
    tensors = x, *states, *weights
    if len(states) != cell.states or not are_plain(*tensors) or states[0].dim() != 3:
        return None
    (_, batch, width), directions = states[0].shape, 1 + bidirectional
    if not (steps := _steps(x, batch_sizes, batch, batch_first)) or not width:
        return None
    inputs, sums = x.shape[-1], cell.gates * width
    shapes: list[Any] = [(layers * directions, batch, width)] * cell.states
    for size in [inputs] * directions + [directions * width] * directions * (layers - 1):
        shapes += [(sums, size), (sums, width), *[(sums,)] * 2 * has_biases]
    if [each.shape for each in tensors[1:]] != shapes:
        return None
    settings = has_biases, layers, float(dropout) if train else 0.0, train, directions, batch_first
    return Call(cell, tensors, batch_sizes, *settings, steps, batch, inputs, width)


def _steps(x: Tensor, batch_sizes: Tensor | None, batch: int, batch_first: bool) -> int:
    """0 unless `x` holds `batch` sequences."""
    if not x.numel():
        return 0
    if batch_sizes is None:
        fits = x.dim() == 3 and x.shape[not batch_first] == batch
        return x.shape[batch_first] if fits else 0
    if x.dim() != 2 or batch_sizes.dim() != 1 or batch_sizes.dtype is not torch.int64:
        return 0
    sizes = batch_sizes.tolist()
    fits = sum(sizes) == len(x) and sizes[0] == batch and sizes[-1] > 0
    return len(sizes) if fits and sizes == sorted(sizes, reverse=True) else 0


def candidates_for(call: Call, dtype: torch.dtype, lowers: bool) -> Candidates:
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(_in_pytorch, call),
        "ours": functools.partial(_layers, call, dtype),
    }
    layers = f"{call.inputs} to {call.layers}x{call.directions}x{call.width}"
    packed = "" if call.batch_sizes is None else " packed"
    sizes = f"{magnitude(call.steps)}x{magnitude(call.batch)}{packed}"
    found = Candidates(
        f"{call.cell.name} {layers} on {sizes} {dtype}",
        (call.dropout, *call.tensors),
        implementations,
        {"ours"},
        lowers,
    )
    return found._replace(timed=lambda: found._replace(operands=(0.0, *call.tensors)))


def in_our_kernels(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a plan, in which they gain at any size. `function` is `torch.lstm` or `torch.gru`."""
    call = None if keywords else parsed(LSTM if function is torch.lstm else GRU, arguments)
    is_usual = call is not None and call.batch_sizes is None
    if call is None or not (is_usual and all(x.dtype is torch.float32 for x in call.tensors)):
        return function(*arguments, **keywords)
    return _layers(call, torch.float32, call.dropout, *call.tensors)


def _in_pytorch(call: Call, p: float, x: Tensor, *others: Tensor) -> Any:
    states, weights = others[: call.cell.states], others[call.cell.states :]
    hx = states if call.cell is LSTM else states[0]
    options = call.has_biases, call.layers, p, call.train, call.directions == 2
    if call.batch_sizes is None:
        return call.cell.function(x, hx, weights, *options, call.batch_first)
    return call.cell.function(x, call.batch_sizes, hx, weights, *options)


def _layers(
    call: Call, dtype: torch.dtype, p: float, x: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    cell = call.cell
    if cell is GRU and torch.is_autocast_enabled("cpu"):
        # Copies, as autocast keeps, so the originals may change before backward.
        x, *copies = (each.to(dtype, copy=True) for each in (x, *others))
        others = tuple(copies)
    states, weights = others[: cell.states], others[cell.states :]
    x = x.transpose(0, 1) if call.batch_first else x
    if _is_onednn(call):  # it saves a copy of whatever is not contiguous
        x, states = x.contiguous(), tuple(state.contiguous() for state in states)
    # The views that plain takes: a change in place then raises the same error.
    count = call.layers * call.directions
    firsts = [s.unbind() if cell is GRU else [s[at] for at in range(count)] for s in states]
    first_rows = None
    if call.batch_sizes is not None:
        first_rows = torch.cat([call.batch_sizes.new_zeros(1), call.batch_sizes.cumsum(0)])
    lasts, each = [], len(weights) // count
    for layer in range(call.layers):
        if layer and p:
            x = dropped(x, p)
        directions = [
            [*(state[at] for state in firsts), *weights[at * each : (at + 1) * each]]
            for at in range(layer * call.directions, (layer + 1) * call.directions)
        ]
        operands = _operands(call, x, directions)
        if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
            x, *last = Layer.apply(call, dtype, first_rows, *operands)
        else:
            (x, *last), _ = _forward(call, dtype, first_rows, operands, keeps_tape=False)
        lasts.append(last)
    ends = map(torch.cat, zip(*lasts, strict=True)) if call.layers > 1 else lasts[0]
    return x.transpose(0, 1) if call.batch_first else x, *ends


def _is_onednn(call: Call) -> bool:
    """Whether plain runs it as one operator. The others are a loop over `linear` and gates."""
    return call.cell is LSTM and call.batch_sizes is None


def _operands(call: Call, x: Tensor, directions: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """One layer's rows, and then each direction's first states, two weights and joined biases.

    What plain's loop would not save is a copy, since it may change before backward.
    """
    copies, states = torch.is_grad_enabled() and not _is_onednn(call), call.cell.states

    def kept(tensor: Tensor, is_saved: bool) -> Tensor:
        return tensor.clone() if copies and not is_saved else tensor

    rows = x if x.is_contiguous() else x.reshape(-1, x.shape[-1])  # a view where plain's is
    found = [kept(rows, any(own[states].requires_grad for own in directions))]
    for own in directions:
        (hidden, *cell), (weight_ih, weight_hh, *biases) = own[:states], own[states:]
        found += [kept(hidden, weight_hh.requires_grad), *cell, kept(weight_ih, x.requires_grad)]
        found.append(kept(weight_hh, call.steps > 1 or hidden.requires_grad))
        if biases:
            found.append(biases[0] + biases[1] if call.cell is LSTM else torch.cat(biases))
    return found


def _by_direction(call: Call, values: Sequence[Any]) -> list[tuple[Sequence[Any], Sequence[Any]]]:
    """Splits what follows a layer's rows into each direction's states and weights."""
    states, each = call.cell.states, (len(values) - 1) // call.directions
    firsts = range(1, len(values), each)
    return [(values[at : at + states], values[at + states : at + each]) for at in firsts]


def _shape(
    call: Call, dtype: torch.dtype, first_rows: Tensor | None, x: Tensor, direction: int
) -> tuple[Any, ...]:
    """As `RnnShape` in csrc/api/rnn.h."""
    inputs = x.shape[-1]
    sizes = call.steps, call.batch, x.numel() // inputs, inputs, call.width
    return *sizes, first_rows, direction, call.directions, dtype is torch.bfloat16


def _dense(tensor: Any, dtype: torch.dtype) -> Any:
    """None stays None. A cast that does nothing would still cost microseconds."""
    if tensor is None:
        return None
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def _native_operands(x: Tensor, weights: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, ...]:
    """As `RnnOperands` in csrc/api/rnn.h."""
    weight_ih, weight_hh, *biases = weights
    bias = _dense(biases[0], torch.float32) if biases else None
    return x, _dense(weight_ih, dtype), _dense(weight_hh, dtype), bias


def _state(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """As `RnnState` in csrc/api/rnn.h."""
    return (*(_dense(each, torch.float32) for each in tensors), None)[:2]


def _forward(
    call: Call,
    dtype: torch.dtype,
    first_rows: Tensor | None,
    operands: Sequence[Tensor],
    keeps_tape: bool,
) -> tuple[tuple[Tensor, ...], list[Any]]:
    """The output and the last states, and then each direction's tape."""
    cell, width, x = call.cell, call.width, _dense(operands[0], dtype)
    rows, tapes = x.numel() // x.shape[-1], []
    last = [layouts.floats(call.directions, call.batch, width) for _ in range(cell.states)]
    leading = (call.steps, call.batch) if first_rows is None else (rows,)
    output = x.new_empty(*leading, call.directions * width)
    for direction, (first, weights) in enumerate(_by_direction(call, operands)):
        tapes.append(layouts.floats(cell.gates + 2 * keeps_tape, rows, width))
        given = _native_operands(x, weights, dtype), _state(first), output, _state(last)
        shape = _shape(call, dtype, first_rows, x, direction)
        native_library.call(f"{cell.name}_forward", *given, tapes[-1], keeps_tape, shape)
    return (output, *(_dense(state, dtype) for state in last)), tapes


class Layer(torch.autograd.Function):
    """From what `_operands` gives to each step's output and the last states, as `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, dtype: torch.dtype, first_rows: Tensor | None, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, tapes = _forward(call, dtype, first_rows, operands, keeps_tape=True)
        ctx.call, ctx.dtype, ctx.first_rows = call._replace(tensors=()), dtype, first_rows
        ctx.set_materialize_grads(False)
        # oneDNN saves its output, so in plain a change to it is an error.
        ctx.save_for_backward(
            *operands, *tapes, outputs[0] if _is_onednn(call) and call.directions == 1 else None
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, wanted, saved = ctx.call, ctx.needs_input_grad[3:], ctx.saved_tensors
        operands, tapes = saved[: len(wanted)], saved[len(wanted) : -1]
        given = {place: grad for place, grad in enumerate(grads) if grad is not None}
        if not given:
            found: Sequence[Tensor | None] = [None] * len(wanted)
        elif all(map(layouts.can_take, given.values())):
            found = _backward(call, ctx.dtype, ctx.first_rows, operands, tapes, wanted, grads)
        else:
            plain = functools.partial(_layer_in_pytorch, call, [*given])
            found = recomputed(plain, operands, wanted, *given.values())
        return None, None, None, *found


def _backward(
    call: Call,
    dtype: torch.dtype,
    first_rows: Tensor | None,
    operands: Sequence[Tensor],
    tapes: Sequence[Tensor],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients are float32, and autograd casts them to their operands' dtypes."""

    def room(operand: Tensor, is_wanted: bool) -> Tensor | None:
        return layouts.floats(*operand.shape) if is_wanted else None

    grad_output, *grad_last = (None if grad is None else grad.resolve_neg() for grad in grads)
    x, incoming = _dense(operands[0], dtype), (_dense(grad_output, dtype), _state(grad_last))
    found = [*map(room, operands, wanted)]
    directions = zip(_by_direction(call, operands), _by_direction(call, found), strict=True)
    for direction, ((_, weights), (grad_first, grad_weights)) in enumerate(directions):
        saved = _native_operands(x, weights, dtype), tapes[direction]
        outgoing = (found[0], *grad_weights, None)[:4], _state(grad_first)
        shape = _shape(call, dtype, first_rows, x, direction)
        native_library.call(f"{call.cell.name}_backward", *saved, *incoming, *outgoing, shape)
    if found[0] is not None and operands[0].stride() == (1, len(x)):  # as plain's `mm` gives it
        found[0] = found[0].t().contiguous().t()
    return found


def _layer_in_pytorch(call: Call, places: Sequence[int], *operands: Tensor) -> list[Tensor]:
    """Some of `Layer`'s results, from PyTorch's operator and in float32."""
    floats = [operand.float() for operand in operands]
    x, firsts, weights = floats[0], [], []
    for states, (weight_ih, weight_hh, *biases) in _by_direction(call, floats):
        firsts.append(states)
        weights += [weight_ih, weight_hh]
        for bias in biases:
            weights += [bias, torch.zeros_like(bias)] if call.cell is LSTM else bias.chunk(2)
    if call.batch_sizes is None:
        x = x.reshape(call.steps, call.batch, -1)
    one = call._replace(layers=1, train=True, batch_first=False)
    results = _in_pytorch(one, 0.0, x, *map(torch.stack, zip(*firsts, strict=True)), *weights)
    return [results[place] for place in places]
