"""Compares a torch function's call with one of a trace, and runs its routine if they are alike.

That happens for every function of a step, and a loop over the arguments would take longer than the
arithmetic. So each form of call gets a function of its own, which is written here.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import arguments, outsiders
from nano_accel.capture.arguments import Branch
from nano_accel.capture.trace import Call, Signature
from nano_accel.system import torch_private

# It takes a function with its arguments, and gives the result or `DIFFERS`.
Follower = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
DIFFERS: Any = object()
is_there = functools.partial(operator.is_not, None)


def have_hooks(values: list[Any], leaves: list[int]) -> bool:
    own = filter(is_there, map(values.__getitem__, leaves))
    return any(map(any, map(torch_private.HOOKS_OF, own)))


_SCOPE = {
    "DIFFERS": DIFFERS,
    "Hook": outsiders.Hook,
    "can_adopt": outsiders.can_adopt,
    "joined": outsiders.joined,
    "reaches_a_plan": outsiders.reaches_a_plan,
    "swap": torch_private.swap,
    "NUMBERS": arguments.NUMBERS,
    "address": Tensor.data_ptr,
    "copysign": math.copysign,
    "generator": torch.default_generator,
    "have_hooks": have_hooks,
    "is_recorded": torch.is_grad_enabled,
    "is_undisturbed": torch_private.is_undisturbed,
}


def follower(call: Call, **of_frame: Any) -> Follower:
    """`of_frame` has `values`, `addresses`, `states`, `cursor`, `place`, `cells` and `launches`."""
    writer = _Writer(call, of_frame.pop("cells"), of_frame.pop("launches"))
    given = writer.given | of_frame
    return _compiled((*given,), "\n".join(writer.lines))(*given.values())


@functools.lru_cache(maxsize=1024)
def _compiled(names: tuple[str, ...], body: str) -> Callable[..., Follower]:
    scope, inner = {**_SCOPE}, textwrap.indent(body, "  ")
    heads = f"def bind({', '.join(names)}):", " def follow(function, args, kwargs):"
    exec(compile("\n".join((*heads, inner, " return follow")), __file__, "exec"), scope)
    return scope["bind"]


class _Writer:
    """The argument in place 3 is `x3`. Nothing of the user's is written into the text."""

    def __init__(self, call: Call, cells: list[Any], launches: list[Any]) -> None:
        self.lines: list[str] = []
        # What the text refers to, by its names.
        self.given: dict[str, Any] = {}
        self._unpack(call.signature)
        self._compare(call, cells)
        self._run(call, launches)

    def _name(self, value: Any) -> str:
        self.given[name := f"c{len(self.given)}"] = value
        return name

    def _require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return DIFFERS")

    def _unpack(self, signature: Signature) -> None:
        constants = dict(signature.constants)
        places, inner = iter(range(signature.size)), list[str]()
        tops = [self._item(first, places, constants, inner) for first in places]
        by_place = len(tops) - len(signature.names)
        names = f"(*kwargs,) == {self._name(signature.names)}" if signature.names else "not kwargs"
        function = self._name(signature.function)
        self._require(f"function == {function}", f"len(args) == {by_place}", names)
        for own, source in ((tops[:by_place], "args"), (tops[by_place:], "kwargs.values()")):
            self.lines += [f"{', '.join(own)}, = {source}"] * bool(own)
        self.lines += inner
        leaves = (f"x{place}" for place in itertools.count(signature.size))
        for place, how in signature.joins:
            self.lines.append(f"how, leaves = joined(x{place})")
            self._require(f"how == {self._name(how)}")
            self.lines.append(f"{', '.join(itertools.islice(leaves, how[-1]))}, = leaves")

    def _item(self, place: int, rest: Iterator[int], constants: Any, lines: list[str]) -> str:
        """Gives its name, and adds the lines that take it apart."""
        if type(branch := constants.get(place)) is Branch:
            own, inner = f"x{place}", list[str]()
            parts = [self._item(next(rest), rest, constants, inner) for _ in range(branch.length)]
            is_slice = branch.kind is slice
            length = "" if is_slice else f" or len({own}) != {branch.length}"
            source = f"{own}.start, {own}.stop, {own}.step" if is_slice else own
            lines.append(f"if type({own}) is not {self._name(branch.kind)}{length}: return DIFFERS")
            lines += [f"{', '.join(parts)}, = {source}"] * bool(parts) + inner
        return f"x{place}"

    def _compare(self, call: Call, cells: list[Any]) -> None:
        signature, name = call.signature, self._name
        conditions = ["is_recorded()", "is_undisturbed()"]
        for place, value in signature.constants:
            if type(value) is not Branch:
                x, own = f"x{place}", name(value)
                is_equal = f"type({x}) is type({own}) and {x} == {own}"
                if type(value) is float and not value:
                    is_equal += f" and copysign(1, {x}) == copysign(1, {own})"
                conditions.append(f"({x} is {own} or {is_equal})")
        if numbers := [f"x{place}" for place, _, _ in signature.numbers]:
            conditions += [f"isinstance({x}, NUMBERS) and type({x}) is not bool" for x in numbers]
            conditions.append(
                " < ".join([f"-{arguments.LARGEST}", *numbers, f"{arguments.LARGEST}"])
            )
        if inputs := [f"x{place}" for place, _, _ in signature.inputs]:
            conditions.append(f"{name(call.are_alike)}({', '.join(inputs)})")
            joins = {f"x{place}" for place, _ in signature.joins}
            continued = [f"x{place}" for place in signature.continued]
            conditions += [f"{x}.is_leaf" for x in inputs if x not in {*joins, *continued}]
            if continued:
                conditions += [f"not {x}.is_leaf" for x in continued]
                conditions.append(f"not reaches_a_plan([{', '.join(continued)}])")
        conditions += ["can_adopt(x0)"] * (call.adopted is not None)
        self._require(*conditions)
        for place, slot, buffer in signature.inputs:
            self.lines.append(f"values[{name(slot)}] = x{place}")
            self.lines.append(f"addresses[{name(buffer)}] = address(x{place})")
        for (place, slot, _), cell in zip(signature.numbers, cells, strict=True):
            self.lines.append(f"values[{name(slot)}] = {name(cell)}.value = x{place}")
        conditions = [f"x{place} is values[{name(slot)}]" for place, slot in signature.known]
        conditions += [f"not have_hooks(values, {name(call.leaves)})"] if call.leaves else []
        if conditions:
            self._require(*conditions)

    def _run(self, call: Call, launches: list[Any]) -> None:
        name, lines = self._name, self.lines
        if call.is_random:
            lines.append("states[place] = generator.get_state()")
        if call.borrowed:
            lines.append(f"found = function(*args, **kwargs){'' if call.container else ','}")
            lines += [f"values[{name(call.outputs[n])}] = found[{n}]" for n in call.borrowed]
        actions = [f"{name(each)}()" for each in launches]
        if call.adopted is not None:
            own, old = name(call.adopted), name(call.signature.inputs[0][1])
            actions.append(f"swap(x0, values[{own}])")
        if actions:  # an error, as for an index out of range, is PyTorch's to report
            lines.append(f"try: failed = {' or '.join(actions)}")
            lines += "except Exception: failed = True", "if failed:"
            lines += [" generator.set_state(states[place])"] * call.is_random + [" return DIFFERS"]
        outputs = ["None" if n is None else f"values[{name(n)}]" for n in call.outputs]
        found = f"{name(call.container)}([{', '.join(outputs)}])" if call.container else outputs[0]
        if call.adopted is not None:
            lines.append(f"values[{own}], values[{old}] = x0, values[{own}]")
            found = "None" if call.signature.function is Tensor.__setitem__ else found
        for place, slot in call.signature.hooks:
            lines.append(f"values[{name(slot)}] = hook = Hook(x{place})")
            found = "hook.handle"
        lines += "cursor[0] = place", f"return {found}"
