"""Compares one operator with PyTorch's through a real accelerated call, in drawn circumstances."""

import contextlib
import dataclasses
import math

import forcing
import torch
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate
from nano_accel.system import pytree

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
ERRORS = {torch.float32: 2e-5, torch.bfloat16: 4e-2}
LAYOUTS = ("contiguous", "contiguous", "transposed", "sliced", "nhwc")


@dataclasses.dataclass
class Case:
    """`shapes` has one for each operand. The other fields say what is done with them."""

    shapes: list
    turn: str = "first"
    layouts: tuple = ()
    frozen: tuple = ()
    # Which operand gets a NaN or an infinity; -1 is the output's gradient.
    special: tuple | None = None
    # Which operand is changed in place between forward and backward; -1 is the output.
    changed: int | None = None
    through_data: bool = False
    twice: bool = False
    seed: int = 0


@st.composite
def cases(draw, shapes, *, layouts=LAYOUTS, special=(0, -1), constant=(), through_data=()):
    """At most one unusual thing happens in a case, so that an error does not hide a wrong value."""
    places = range(len(shapes))
    case = Case(shapes, draw(st.sampled_from([*forcing.TURNS])), seed=draw(st.integers(0, 999)))
    case.layouts = tuple(draw(st.sampled_from(layouts)) for _ in shapes)
    case.frozen = (*constant, *draw(st.lists(st.sampled_from(places), max_size=1)))
    event = draw(st.sampled_from(["none", "special", "changed", "changed", "data", "twice"]))
    if event == "special":
        values = st.sampled_from([math.nan, math.inf, -math.inf])
        case.special = draw(st.sampled_from(special)), draw(values)
    elif event == "changed":
        case.changed = draw(st.sampled_from([*places, -1]))
    elif event == "data" and through_data:
        case.changed, case.through_data = draw(st.sampled_from(through_data)), True
    case.twice = event == "twice"
    return case


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.filters = function, nn.Parameter(torch.ones(1, 1, 1, 1))
        self.recurrent = nn.LSTM(1, 1)  # with these two, every pass applies

    def forward(self, *operands):
        return self.function(*operands)


def assert_as_pytorch(function, case, tolerance=1e-4):
    """The same values, shapes, strides and random state, or the same error."""
    expected = _outcome(_exercise, function, case)
    with forcing.forced(case.turn):
        found = _outcome(accelerate(_exercise, disable="graph"), function, case)
    if isinstance(expected, tuple) or isinstance(found, tuple):
        assert type(found) is type(expected), [x for x in (found, expected) if type(x) is tuple]
        assert found == expected
        return
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = found[name]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        assert _strides(ours) == _strides(theirs) or name.startswith("second"), name
        # Whether a sum with an infinity ends as one or as a NaN depends on its order.
        ours, theirs = (x.detach().nan_to_num(*[math.nan] * 3) for x in (ours, theirs))
        limit = tolerance * max(theirs.nan_to_num(0).abs().max().item(), 1)
        message = lambda text, name=name: f"{name}: {text}"  # noqa: E731
        assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True, msg=message)


def assert_same_error(function, *operands):
    """Of bad arguments, PyTorch's own words."""
    errors = []
    for turn in (None, *forcing.TURNS):
        call = accelerate(_forward) if turn else _forward
        with forcing.forced(turn) if turn else contextlib.nullcontext():
            try:
                call(Layer(function), *operands)
            except Exception as error:
                errors.append((type(error), str(error)))
    assert errors == errors[:1] * (1 + len(forcing.TURNS))
    assert errors


def _forward(layer, *operands):
    return layer(*operands)


def _outcome(call, function, case):
    layer = Layer(function)
    torch.manual_seed(case.seed)
    try:
        return call(layer, case)
    except RuntimeError as error:
        return type(error), str(error).partition(":")[0]


def _exercise(layer, case):
    leaves = [_operand(case, place) for place in range(len(case.shapes))]
    # Each has been changed in place before the call, as a residual sum has.
    operands = [_laid_out(leaf, case, place).mul_(1) for place, leaf in enumerate(leaves)]
    outputs = pytree.tensors(layer(*operands))
    found = {f"output {place}": output for place, output in enumerate(outputs)}
    found["draw"] = torch.rand(1)
    if case.changed is not None:
        target = [*operands, outputs[0]][case.changed]
        (target.data if case.through_data else target).mul_(0.5)
    seeds = [_with_special(torch.randn(output.shape), case, -1) for output in outputs]
    learning = {place: x for place, x in enumerate(operands) if x.requires_grad}
    if not (learning and outputs[0].requires_grad):
        return found
    # Changing an operand gives it a new node, so only its leaf still has a gradient.
    if case.changed is not None and not case.through_data:
        learning = {place: leaves[place] for place in learning}
    grads = torch.autograd.grad(outputs, [*learning.values()], seeds, create_graph=case.twice)
    found |= {f"gradient {place}": grad for place, grad in zip(learning, grads, strict=True)}
    if case.twice and (total := sum(grad.square().sum() for grad in grads)).requires_grad:
        second = torch.autograd.grad(total, [*learning.values()], materialize_grads=True)
        found |= {f"second {place}": grad for place, grad in zip(learning, second, strict=True)}
    return found


def _operand(case, place):
    values = _with_special(torch.randn(case.shapes[place]), case, place)
    return values.requires_grad_(place not in case.frozen)


def _with_special(values, case, place):
    if case.special and case.special[0] == place:
        values.view(-1)[case.seed * 7919 % values.numel()] = case.special[1]
    return values


def _laid_out(x, case, place):
    layout = case.layouts[place] if case.layouts else "contiguous"
    if layout == "nhwc" and x.dim() == 4:
        return x.clone(memory_format=torch.channels_last)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    if layout == "transposed" and x.dim() > 1:
        pair = (1, 2) if x.dim() > 2 else (0, 1)
        return x.transpose(*pair).clone(memory_format=torch.contiguous_format).transpose(*pair)
    return x.clone()


def _strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def image(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last).requires_grad_()


def assert_candidates_agree(candidates, dtype, autocast=False):
    found = []
    for implementation in candidates.implementations.values():
        with torch.autocast("cpu", enabled=autocast):
            output = implementation(*candidates.operands)
        torch.manual_seed(2)
        leaves = [x for x in candidates.operands if x is not None and x.requires_grad]
        seed = torch.randn(output.shape).to(dtype)
        found.append([output, *torch.autograd.grad(output, leaves, seed)])
    assert len(found) > 1
    for each in found[1:]:
        for ours, theirs in zip(each, found[0], strict=True):
            limit = ERRORS[dtype] * max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
            assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)
        assert each[0].stride()[1:] == found[0][0].stride()[1:]
