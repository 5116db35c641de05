"""Runs a checkpointed function's plan again in backward, for the tensors that it saves."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nano_accel.autotune.tuner import repeating
from nano_accel.graph.demand import MOVES
from nano_accel.graph.engine import Model
from nano_accel.graph.nodes import Graph, Node
from nano_accel.graph.recording import Recording
from nano_accel.graph.run import Plan, Run
from nano_accel.ops.low_rank import LowRank
from nano_accel.ops.pointwise import Pointwise
from nano_accel.system import torch_private


class Draw(NamedTuple):
    """Gives a dropout's mask again, which is not kept."""

    random: Tensor | None
    draw: Callable[[], Any]


class _Saved:
    """What autograd has in place of a tensor that a plan saves."""

    def __init__(self, tensor: Tensor) -> None:
        self.value: Any = tensor.detach()
        self.unpack: Callable[[Any], Tensor] = _same

    def tensor(self) -> Tensor:
        return self.unpack(self.value)


class Rerun:
    """Runs a plan as often as is needed, and saves the same tensors each time."""

    def __init__(
        self, model: Model, plan: Plan, recording: Recording, draws: dict[int, Draw]
    ) -> None:
        self._model, self._plan, self._draws = model, plan, draws
        self._state = recording.state
        self._inputs = {n: each for n, each in recording.inputs.items() if n not in draws}
        self._choices: dict[Any, str] = {}

    def run(
        self, inputs: dict[int, Tensor], unread: Collection[Node] = ()
    ) -> tuple[Run, list[_Saved]]:
        """Gives what is still saved at the end: a kernel that was given up has saved too."""
        made: list[weakref.ref[_Saved]] = []

        def pack(tensor: Tensor) -> _Saved:
            made.append(weakref.ref(saved := _Saved(tensor)))
            return saved

        torch.set_autocast_enabled("cpu", False)  # until the thread's state is restored
        run = Run(self._plan, inputs, self._model, None)
        run.unread = unread
        with repeating(self._choices), saved_tensors_hooks(pack, _Saved.tensor):
            run.finish()
        return run, [saved for each in made if (saved := each()) is not None]

    def save_again(self, inputs: dict[int, Tensor], states: dict[int, Tensor]) -> None:
        """Is given what a `SecondRun` has gathered. The first run's values stand for the rest."""
        inputs, pack = self._inputs | inputs, torch_private.packing_hook()
        with self._state.restored():
            for number in self._draws.keys() - inputs.keys():
                with drawing_from(states.get(number, self._draws[number].random)):
                    (inputs[number],) = self._draws[number].draw()
            for each in self.run(inputs, _unread(self._plan.graph))[1]:
                pack(each.value)


@functools.lru_cache(maxsize=16)
def _unread(graph: Graph) -> set[Node]:
    """The values on which nothing that is saved depends, as a block's last product often is."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if not node.is_saved and all(u in found and _passes_on(u, node) for u in node.users):
            found.add(node)
    return found


def _passes_on(user: Node, operand: Node) -> bool:
    """Whether the operand's values reach only the result."""
    kernel = user.options.get("kernel")
    if not (type(kernel) in (Pointwise, LowRank) or user.kind in (*MOVES, "pointwise")):
        return False
    saves = {*user.call.saves, *getattr(kernel, "saves", ())}  # type: ignore[union-attr]
    return not any(each is operand and n in saves for n, each in enumerate(user.inputs))


@contextlib.contextmanager
def drawing_from(state: Tensor | None) -> Iterator[None]:
    with torch.random.fork_rng([], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state)
        yield


def _same(value: Any) -> Any:
    return value
