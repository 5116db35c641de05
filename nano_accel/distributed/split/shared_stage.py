"""Has a team compute a stage, and puts that into the caller's autograd graph.

Inputs on which the same outputs depend share one node, and each output has a node of its own. So
backward reaches just the inputs that it would in plain. What the team can't do, the caller does
on the whole batch: a dead worker's share, a second derivative, a backward after the call's end.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nano_accel.distributed.split import team as teams
from nano_accel.distributed.split.stage import Stage
from nano_accel.distributed.split.team import Abandoned, Begun, Team
from nano_accel.graph import promises
from nano_accel.graph.nodes import Node
from nano_accel.ops.fallback import FirstMemory, overwrite
from nano_accel.ops.layouts import Relaid, with_values
from nano_accel.system import copy_on_write, exposure, torch_private

# They begin as PyTorch's do.
_SECOND_BACKWARD = (
    "Trying to backward through the graph a second time.\nGive the first one retain_graph=True."
)
_WAS_CHANGED = "needed for gradient computation has been modified by an inplace operation"
_CHANGED = (
    f"one of the variables {_WAS_CHANGED}: an input of a model's call, of shape {{shape}}.\n"
    "Change it after backward."
)


class Host(Protocol):
    team: Team
    # Until a backward pass has found them unchanged, a model's weights are copied too.
    keeps_weights: bool

    @property
    def goes_everywhere(self) -> bool:
        """Whether the running backward pass goes to every leaf."""

    def failed(self, cause: str) -> None:
        """A share has raised, and the whole batch has not."""

    def on_second_derivative(self) -> None: ...


def run(stage: Stage, inputs: list[Tensor], host: Host) -> tuple[list[Tensor], bool]:
    """The outputs, and whether the workers computed them."""
    try:
        outputs, begun = host.team.forward(stage, inputs)
    except Abandoned as abandoned:
        cause = abandoned.cause
    else:
        assert begun.kept is not None
        for place in stage.written:  # through `data`: plain leaves their versions alone too
            inputs[place].data.copy_(begun.kept.leaves[place])
        if stage.reach:
            outputs = _Pass(stage, inputs, begun, host).attached(inputs, outputs)
        return outputs, True
    with stage.mode.entered():
        outputs = stage.run_whole(inputs, host.team.size)
        for place, port in enumerate(stage.outputs):
            node = Node(None, (), port.meta._replace(strides=teams.layout_for(port.meta)[1]))
            outputs[place] = promises.as_promised(node, outputs[place], [*inputs, *outputs[:place]])
    if cause is not None:
        host.failed(cause)
    return outputs, False


class _Input(NamedTuple):
    """For computing a stage again. Weights seldom have a `copy`, which each step would pay for."""

    tensor: Tensor
    version: int
    copy: Tensor | None
    first: FirstMemory | None = None

    @classmethod
    def of(cls, x: Tensor, keeps_weights: bool) -> _Input:
        if isinstance(x, nn.Parameter):
            own = x.detach().clone() if keeps_weights else None
            return cls(x, torch_private.version(x), own, FirstMemory.of(x))
        copy = None if exposure.has_outside_writers(x) else copy_on_write.copy_of(x).detach()
        # Not the object itself, which may be handed to the user, and moved in the graph.
        return cls(
            Relaid.apply(x, None) if x.requires_grad else x.detach(), torch_private.version(x), copy
        )

    @property
    def has_changed(self) -> bool:
        return torch_private.version(self.tensor) != self.version

    def as_it_was(self, is_written: bool) -> Tensor:
        if is_written:
            return self.tensor.clone()
        return Relaid.apply(
            self.tensor, lambda x: x.detach() if self.copy is None else self.copy.detach()
        )


class _Pass:
    """One forward pass of a stage, until its backward has run."""

    def __init__(self, stage: Stage, inputs: list[Tensor], begun: Begun, host: Host) -> None:
        self._stage, self._host = stage, host
        self._begun: Begun | None = begun
        self._inputs = [_Input.of(x, host.keeps_weights) for x in inputs]
        # Of the outputs: their version counters, and their first versions.
        self._counters: dict[int, tuple[Tensor, int]] = {}
        # Those that plain saves, each with its values as they were.
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}
        # The outputs through which backward may still go.
        self._open = {place for place, port in enumerate(stage.outputs) if port.meta.requires_grad}
        # Of the running backward pass: its number, the outputs' gradients and the inputs'.
        self._task = -1
        self._given: dict[int, Tensor] = {}
        self._found: dict[int, Tensor] = {}

    def attached(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        classes = collections.defaultdict(list)
        for place in self._stage.reached(self._open):
            classes[self._stage.reach[~place]].append(place)
        tokens = {
            reach: _Inputs.apply(self, places, *(inputs[place] for place in places))
            for reach, places in classes.items()
        }
        for place in self._open:
            own = (token for reach, token in tokens.items() if place in reach)
            outputs[place] = _Output.apply(self, place, [outputs[place]], *own)
        for place in self._stage.held:
            counter = torch_private.version_counter(outputs[place])
            self._counters[place] = counter, torch_private.version(counter)
        for place in self._stage.saved_outputs:
            alias = outputs[place].detach()
            self._saved[place] = alias, copy_on_write.shared(alias, Tensor.clone)
        return outputs

    def give(self, place: int, grad: Tensor | None) -> None:
        if place not in self._open:
            raise RuntimeError(_SECOND_BACKWARD)
        if self._task != (task := torch_private.backward_number()):
            self._task, self._given, self._found = task, {}, {}
        if grad is not None:
            self._given[place] = grad

    def take(self, places: Sequence[int]) -> list[Tensor | None]:
        """The engine has run the outputs' nodes by now, since they were made later."""
        if self._given:
            given, self._given = dict(sorted(self._given.items())), {}
            for place, grad in self._gradients(given).items():
                self._found[place] = self._found[place] + grad if place in self._found else grad
        return [self._found.pop(place, None) for place in places]

    def _gradients(self, given: dict[int, Tensor]) -> Mapping[int, Tensor]:
        ends = self._host.goes_everywhere and not torch_private.retains_graph()
        found, cause = None, None
        # A worker may have saved a copy of its rows, and would not notice.
        for place, each in enumerate(self._inputs) if self._host.goes_everywhere else ():
            if each.has_changed and self._stage.saves(place, given):
                raise RuntimeError(_CHANGED.format(shape=[*each.tensor.shape]))
        # The workers would not see these changes, and plain's backward does.
        is_overwritten = self._earlier(self._stage.saved_inputs) or self._overwritten_outputs()
        if not (is_overwritten or torch.is_grad_enabled()):
            self._host.keeps_weights = False
        if torch.is_grad_enabled():
            self._host.on_second_derivative()
        elif (
            not is_overwritten
            and self._begun is not None
            and self._begun.kept
            and all(map(_is_plain, given.values()))
        ):
            self._count_changes(self._begun.kept.counters)
            try:
                found = self._host.team.backward(self._begun, given, not ends)
            except Abandoned as abandoned:
                cause = abandoned.cause
            finally:
                self._begun = self._begun if found is not None else None
        if cause is not None and _WAS_CHANGED in cause:
            raise RuntimeError(cause.partition(": ")[2])
        if found is None:
            found = self._whole_gradients(given)
        if cause is not None:
            self._host.failed(cause)
        if ends:
            self._close(given)
        return found

    def _earlier(self, places: Iterable[int]) -> dict[int, Tensor]:
        """The values that those inputs had, of those that have changed past autograd."""
        sent, found = self._begun.given if self._begun else [], {}
        with torch_private.unobserved():
            for place in places:
                x, _, copy, _ = each = self._inputs[place]
                before = sent[place] if copy is None and sent else copy
                if before is None or each.has_changed or torch_private.are_aliases(before, x):
                    continue
                if not copy_on_write.is_unchanged(x, before):
                    found[place] = before
        return found

    def _count_changes(self, outputs: Sequence[Tensor]) -> None:
        """Of the user's outputs, in place. Backward then raises if plain has saved one."""
        for place, (counter, version) in self._counters.items():
            if torch_private.version(counter) != version:
                torch.autograd.graph.increment_version(outputs[place])

    def _overwritten_outputs(self) -> list[int]:
        with torch_private.unobserved():
            return [
                place
                for place, (alias, before) in self._saved.items()
                if torch_private.version(alias) == self._counters[place][1]
                and not copy_on_write.is_unchanged(alias, before)
            ]

    def _close(self, given: Mapping[int, Tensor]) -> None:
        for value, reach in self._stage.reach.items():
            if value >= 0 and not reach.isdisjoint(given):
                self._open -= reach
        if not self._open:
            self._begun, self._inputs, self._saved = None, [], {}

    def _whole_gradients(self, given: dict[int, Tensor]) -> dict[int, Tensor]:
        stage, differentiates = self._stage, torch.is_grad_enabled()
        places = stage.reached(given)
        unread = {*stage.reached(self._open - {*given})}.difference(places)
        for place, each in enumerate(self._inputs):
            is_lost = each.has_changed and (each.copy is None or stage.saves(place, given))
            if is_lost and place not in unread:
                raise RuntimeError(_CHANGED.format(shape=[*each.tensor.shape]))
        earlier = self._earlier({*range(len(self._inputs))} - {*stage.written})
        with torch_private.unobserved(), torch_private.without_saved_tensor_hooks():
            with stage.mode.entered():
                own = [x.as_it_was(n in stage.written) for n, x in enumerate(self._inputs)]
                for place, before in earlier.items():
                    own[place] = with_values(self._inputs[place].tensor, before.clone())
                for place in places:  # it may have been frozen since
                    own[place].requires_grad_()
                outputs = stage.run_whole(own, self._host.team.size)
            self._count_changes(outputs)
            for place in earlier:
                overwrite(own[place], self._inputs[place].tensor, self._inputs[place].first)
            for place in self._overwritten_outputs():
                overwrite(outputs[place], self._saved[place][0], None)
            roots, leaves = tuple(outputs[n] for n in given), tuple(own[n] for n in places)
            found = torch_private.gradients(roots, (*given.values(),), leaves, True, differentiates)
        return {n: grad for n, grad in zip(places, found, strict=True) if grad is not None}


def _is_plain(grad: Tensor) -> bool:
    is_seen = torch_private.is_observed() or torch_private.in_functional_transform()
    return not is_seen and grad.layout is torch.strided and torch_private.has_memory(grad)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: _Pass, places: list[int], *inputs: Tensor) -> Tensor:
        ctx.own, ctx.places = own, places
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.own.take(ctx.places)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: _Pass, place: int, value: list[Tensor], *tokens: Tensor) -> Tensor:
        ctx.own, ctx.place = own, place
        ctx.set_materialize_grads(False)
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        ctx.own.give(ctx.place, grad)
        return (None,) * len(ctx.needs_input_grad)
