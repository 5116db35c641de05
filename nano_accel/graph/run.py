"""A rewritten graph as a list of steps, and one run of it."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph import demand, promises, rewrites, sections, steps, taping
from nano_accel.graph.demand import Demand
from nano_accel.graph.nodes import Graph, Node
from nano_accel.graph.replay import Replay
from nano_accel.graph.sections import Section
from nano_accel.graph.thread_state import ThreadState
from nano_accel.graph.walk import Gap, Host, Step, Walk
from nano_accel.runtime.tracing import Skipper
from nano_accel.system import interrupts, torch_private

# Tracing a section takes as long as its tapes save in about the second number of runs. A model that
# has had the first is likely to go on, unless its sizes are many.
_WAIT, _WAIT_AMONG_MANY_SIZES, _FEW_SIZES = 3, 12, 2


@dataclasses.dataclass
class Family:
    """The plans of one outline."""

    plans: int = 0
    # Of the sections in one of them.
    most_alike: int = 1 << 30

    @property
    def wait(self) -> int:
        return _WAIT if self.plans <= _FEW_SIZES else _WAIT_AMONG_MANY_SIZES


class Plan:
    def __init__(self, graph: Graph, entries: Sequence[Any], families: dict[int, Family]) -> None:
        # The same for the plans of one model's code, whatever the sizes. The rewrites go by those.
        self.outline = hash(tuple(node.call.name for node in graph.nodes if node.call))
        rewrites.apply(graph)
        self._sections = sections.arrange(graph)
        self.graph, self.can_skip = graph, demand.can_skip(graph)
        self.inputs = [node for node in graph.nodes if node.call is None]
        self.visible = [node for node in graph.nodes if node.is_visible]
        ends: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            if not node.is_visible:
                ends[node.users[-1] if node.users else node].append(node)
        self.steps = [
            Step(n, steps.step_for(n), n.call.plain, n.is_held, ends[n])
            for n in graph.nodes
            if n.call
        ]
        self.runs, self._entries = 0, entries
        self.family = families.setdefault(self.outline, Family())
        self.family.plans += 1

    def has_waited(self, alike: int) -> bool:
        """Whether a section may have a tape, if so many are alike."""
        return self.runs * alike > self.family.wait

    @functools.cached_property
    def sections(self) -> dict[int, Section]:
        """By the place of each one's first step."""
        places = {step.node: place for place, step in enumerate(self.steps)}
        spans = ((places[own[0]], places[own[-1]] + 1) for own in self._sections)
        found = {first: Section(self.steps[first:end]) for first, end in spans}
        sections.share(found.values(), self._entries)
        self.family.most_alike = max((each.alike for each in found.values()), default=0)
        return found

    @functools.cached_property
    def has_writes(self) -> bool:
        return any(each.written for each in self.sections.values())


class Run(Walk):
    """After an interrupt, `finish` goes on where it was.

    With `fills`, it computes every row without autograd, into the gaps of an earlier run.
    """

    may_replay = True

    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[int, Tensor],
        host: Host,
        demand: Demand | None,
        fills: Mapping[tuple[Node, int], Gap] | None = None,
    ) -> None:
        super().__init__(host, demand.rows if demand else {}, demand.to_check() if demand else ())
        self.plan, self.keeps = plan, fills is not None
        self._inputs, self._fills, self._is_profiled = inputs, fills, torch_private.is_profiled()
        self._start()

    def _start(self) -> None:
        # Whether rows are skipped in a value that Python holds.
        self.leaves_gaps = any(node.base in self.rows for node in self.plan.visible)
        self.gaps: dict[tuple[Node, int], Gap] = {}
        # They have further gaps, in what they have saved.
        self.replays: list[weakref.ref[Replay]] = []
        self.values = {node: self._inputs[node.number] for node in self.plan.inputs}
        # The values that Python holds.
        self.outputs: dict[Node, Tensor] = {}
        self.parts, self.tracked, self._done = {}, [], 0

    def finish(self) -> None:
        plan, setting = self.plan, None
        is_traceable = torch_private.is_undisturbed() and not torch.is_inference_mode_enabled()
        if self.may_replay and is_traceable and not self.keeps:
            plan.runs += 1
            setting = (
                self.host.choices.setting() if plan.has_waited(plan.family.most_alike) else None
            )
        if setting is None:
            while self._done < len(plan.steps):
                self._step()
        elif plan.has_writes:  # a section that was cut short would write again
            interrupts.held(self._by_sections, setting)
        else:
            self._by_sections(setting)
        self.parts.clear()
        self.values.clear()

    def _by_sections(self, setting: object) -> None:
        state, own = ThreadState(), self.plan.sections
        setting = setting, state.flags, state.is_training, torch.get_num_threads()
        while self._done < len(self.plan.steps):
            if (section := own.get(self._done)) and self.plan.has_waited(section.alike):
                self._take(section, setting, state)
            else:
                self._step()

    def _take(self, section: Section, setting: object, state: ThreadState) -> None:
        inputs = [*map(self.values.__getitem__, section.inputs)]
        rows, own = taping.of(section, self, (setting, self.leaves_gaps))
        if any(map(any, map(torch_private.HOOKS_OF, inputs))):  # they see the steps' order
            self.take_steps(section)
        elif own.is_due() and not self._is_profiled:
            own.trace(section, self, inputs, rows)
        elif (traced := own.traced_for(inputs, rows, self.host)) is None:
            self.take_steps(section)
        elif (replay := Replay(section, traced, self, inputs, rows, state)).stop is None:
            self._accept(section, replay, inputs)
        else:
            own.missed(is_costly=True)
            skipper = Skipper(traced.forward.operations[: replay.stop], replay.memory)
            skipper.watch(self.take_steps, section)

    def take_steps(self, section: Section) -> bool:
        """False if the run has started again."""
        return all(self._step() for _ in section.steps)

    def _accept(self, section: Section, replay: Replay, inputs: list[Tensor]) -> None:
        self.values[section.root] = output = replay.output(inputs)
        self.host.choices.count(replay.traced.notes)
        if self.leaves_gaps:
            self.replays.append(weakref.ref(replay))
            if section.root in self.rows:
                self._note_gaps(section.root, output, [])
        self._done += len(section.steps)
        for each in section.ends:
            del self.values[each]

    def _step(self) -> bool:
        """False if the run has started again, with every row."""
        node, _, _, is_promised, ends = step = self.plan.steps[self._done]
        values = self.values
        operands = [values[each] for each in node.inputs]
        if (output := self.compute(step, operands)) is None:
            self.rows, self.checked = {}, ()
            self._start()
            return False
        if is_promised:
            self.tracked.append(output)
            output = promises.as_promised(node, output, operands)
        if self._fills is not None or (self.leaves_gaps and node in self.rows):
            self._note_gaps(node, output, operands)
        self.tracked.clear()
        if node.is_visible and self._is_profiled:
            self.outputs[node], output = promises.unprofiled(output, node.base is not node)
        elif node.is_visible:
            self.outputs[node] = output
        values[node] = output
        self._done += 1
        for each in ends:
            del values[each]
        return True

    def _note_gaps(self, node: Node, output: Tensor, operands: list[Tensor]) -> None:
        old = {torch_private.storage_address(each) for each in operands}
        is_snapshot = node.kind == "copy" and torch_private.is_copy_on_write(output)
        for place, tensor in enumerate((output, *self.tracked)):
            if self._fills is not None:
                if gap := self._fills.get((node, place)):
                    gap.fill(tensor)
            elif torch_private.storage_address(tensor) not in old or is_snapshot:
                where = tensor.storage_offset(), tensor.shape, tensor.stride()
                self.gaps[node, place] = Gap(weakref.ref(tensor.untyped_storage()), where)
