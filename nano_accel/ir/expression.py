"""Expressions in the operations of csrc/pointwise/program.c, and their derivatives."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

from nano_accel.system.topological import postorder

# These give one value for a row. `row_mean` divides the sum by its number.
REDUCTIONS = "row_sum", "row_mean", "row_max"
BY_ROWS = *REDUCTIONS, "rotate_half"
# Only these may have an infinite slope where their value is finite.
STEEP = "div", "sqrt"
_CARRYING = "add", "sub", "mul", "scale", "shift", "divide", "normalise", "round_to_bf16"


class Expression:
    """Equal ones are one object. Make them with `make`, or with Python's operators."""

    __slots__ = (
        "__weakref__",
        "arguments",
        "high",
        "is_by_row",
        "low",
        "needs_whole_rows",
        "operation",
    )

    def __init__(self, operation: str, arguments: Arguments, low: float, high: float) -> None:
        self.operation, self.arguments, self.low, self.high = operation, arguments, low, high
        # Whether it has one value for a whole row.
        self.is_by_row: bool = operation in REDUCTIONS or (
            operation != "load" and all(each.is_by_row for each in arguments)
        )
        self.needs_whole_rows: bool = operation in BY_ROWS or any(
            each.needs_whole_rows for each in arguments
        )

    def __add__(self, other: Term) -> Expression:
        if isinstance(other, Expression):
            return make("add", self, other)
        return make("shift", self, low=other)

    def __mul__(self, other: Term) -> Expression:
        if isinstance(other, Expression):
            return make("mul", self, other)
        return self if other == 1 else make("scale", self, low=other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expression:
        return self * -1.0

    def __sub__(self, other: Term) -> Expression:
        return make("sub", self, other) if isinstance(other, Expression) else self + -float(other)

    def __rsub__(self, other: float) -> Expression:
        return make("sub", other, self)

    def __truediv__(self, other: Term) -> Expression:
        if isinstance(other, Expression):
            return make("div", self, other)
        # A product is faster, but only a power of two has a reciprocal that is not rounded.
        mantissa, exponent = math.frexp(other)
        is_exact = abs(mantissa) == 0.5 and abs(exponent) < _LARGEST_EXPONENT
        return self * (1 / other) if is_exact else make("divide", self, low=other)

    def __rtruediv__(self, other: float) -> Expression:
        return make("div", other, self)


_LARGEST_EXPONENT = 126  # of a normal float32 whose reciprocal is normal too
Term = Expression | float
Arguments = tuple[Expression, ...]

_known: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def make(operation: str, *terms: Term, low: float = 0.0, high: float = 0.0) -> Expression:
    arguments = tuple(t if isinstance(t, Expression) else make("constant", low=t) for t in terms)
    with _lock:
        key = operation, arguments, float(low).hex(), float(high).hex()
        found = _known.get(key)
        if found is None:
            found = _known[key] = Expression(operation, arguments, float(low), float(high))
        return found


def load(slot: int) -> Expression:
    return make("load", low=slot)


def slots_in(expressions: Iterable[Expression]) -> set[int]:
    return {int(each.low) for each in in_order(expressions) if each.operation == "load"}


@functools.lru_cache(maxsize=1024)
def carried(root: Expression) -> set[int]:
    """The slots from which a NaN or an infinity always reaches that row of the result."""
    parts = postorder([root], lambda part: part.arguments if part.operation in _CARRYING else ())
    return {int(part.low) for part in parts if part.operation == "load"}


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Each part once, after its arguments."""
    return postorder(roots, lambda part: part.arguments)


def substituted(root: Expression, operands: Sequence[Expression]) -> Expression:
    """With those in place of its loads."""
    new: dict[Expression, Expression] = {}
    for part in in_order([root]):
        if part.operation == "load":
            new[part] = operands[int(part.low)]
        elif (arguments := (*map(new.__getitem__, part.arguments),)) == part.arguments:
            new[part] = part
        else:
            new[part] = make(part.operation, *arguments, low=part.low, high=part.high)
    return new[root]


def where(condition: Expression, yes: Term, no: Term) -> Expression:
    return make("if_greater", condition, 0.0, yes, no)


def leaky(x: Expression, slope: Term) -> Expression:
    """An infinity above 0 must not reach the gradient of a slope that is learned."""
    return where(x, x, (where(x, 0.0, x) if isinstance(slope, Expression) else x) * slope)


# Operations that only differ in their derivative from the one that runs.
RUNS_AS = {"relu": "clamp", "open_clamp": "clamp"}

# From the result `y`, its gradient `g` and the arguments, to the arguments' gradients.
_DERIVATIVES: dict[str, Callable[..., tuple[Expression | None, ...]]] = {
    "add": lambda y, g, a, b: (g, g),
    "sub": lambda y, g, a, b: (g, -g),
    "mul": lambda y, g, a, b: (g * b, g * a),
    "div": lambda y, g, a, b: (g / b, -(g * (y / b))),
    "scale": lambda y, g, a: (g * y.low,),
    "divide": lambda y, g, a: (g / y.low,),
    "normalise": lambda y, g, a, b, c, d: (g * c, -(g * c), make("sub_mul", a, b, g), g),
    "shift": lambda y, g, a: (g,),
    "round_to_bf16": lambda y, g, a: (make("round_to_bf16", g),),
    "abs": lambda y, g, a: (g * (where(a, 1.0, 0.0) - where(-a, 1.0, 0.0)),),
    "sqrt": lambda y, g, a: (g / (y * 2.0),),
    "exp": lambda y, g, a: (g * y,),
    "tanh": lambda y, g, a: (g * (1.0 - y * y),),
    "sigmoid": lambda y, g, a: (g * (y * (1.0 - y)),),
    "erf": lambda y, g, a: (g * (make("exp", -(a * a)) * (2 / math.sqrt(math.pi))),),
    "gelu": lambda y, g, a: (make("gelu_backward", a, g),),
    "silu": lambda y, g, a: (make("silu_backward", a, g),),
    "hardswish": lambda y, g, a: (make("hardswish_backward", a, g),),
    "relu": lambda y, g, a: (make("above", a, g),),
    "open_clamp": lambda y, g, a: (make("between", a, g, low=y.low, high=y.high),),
    "clamp": lambda y, g, a: (make("within", a, g, low=y.low, high=y.high),),
    "if_greater": lambda y, g, a, b, c, d: (
        None,
        None,
        make("if_greater", a, b, g, 0.0),
        make("if_greater", a, b, 0.0, g),
    ),
    "row_sum": lambda y, g, a: (g,),
    "row_mean": lambda y, g, a: (g / y.low,),
    "row_max": lambda y, g, a: (None,),  # softmax subtracts it, which changes nothing
    "rotate_half": lambda y, g, a: (-make("rotate_half", g),),
}


def gradients(root: Expression, seed: Expression, slots: Collection[int]) -> dict[int, Expression]:
    """By reverse-mode differentiation. A broadcast operand's must still be summed."""
    parts, learning = in_order([root]), {*map(load, slots)}
    for part in parts:
        if not learning.isdisjoint(part.arguments):
            learning.add(part)
    found = {root: seed}
    for part in reversed(parts):
        if part not in found or not part.arguments:
            continue
        terms = _DERIVATIVES[part.operation](part, found[part], *part.arguments)
        for argument, term in zip(part.arguments, terms, strict=True):
            if term is not None and argument in learning:
                if argument.is_by_row and not part.is_by_row:
                    term = make("row_sum", term)
                found[argument] = found[argument] + term if argument in found else term
    return {slot: found.get(load(slot)) or make("constant") for slot in slots}
