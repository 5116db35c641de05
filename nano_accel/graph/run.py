"""A rewritten graph as a list of steps, and one run of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nano_accel.graph import demand, promises, rewrites, steps
from nano_accel.graph.demand import Demand, is_finite
from nano_accel.graph.nodes import Graph, Node
from nano_accel.ops.candidates import Fastest
from nano_accel.ops.fusion import Unfit
from nano_accel.ops.rows import LiveRows
from nano_accel.system import torch_private


class Host(Protocol):
    """As in `steps.Context`."""

    fastest: Fastest
    note: Callable[[str], None]

    def on_fallback(self, operator: str, error: Exception | None) -> None: ...


class _Step(NamedTuple):
    node: Node
    run: steps.Step | None
    plain: Any
    # Whether the user can reach its memory.
    is_promised: bool
    # The values that no later step needs.
    ends: list[Node]


class Plan:
    def __init__(self, graph: Graph) -> None:
        # The same for the plans of one model's code, whatever the sizes. The rewrites go by those.
        self.outline = hash(tuple(node.call.name for node in graph.nodes if node.call))
        rewrites.apply(graph)
        self.graph, self.can_skip = graph, demand.can_skip(graph)
        self.inputs = [node for node in graph.nodes if node.call is None]
        self.visible = [node for node in graph.nodes if node.is_visible]
        ends: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            if not node.is_visible:
                ends[node.users[-1] if node.users else node].append(node)
        self.steps = [
            _Step(n, steps.step_for(n), n.call.plain, n.is_held, ends[n])
            for n in graph.nodes
            if n.call
        ]


class Gap(NamedTuple):
    """A tensor in which rows were skipped. This does not keep it alive."""

    storage: weakref.ref[torch.UntypedStorage]
    place: tuple[Any, ...]

    def fill(self, whole: Tensor) -> None:
        """Past its version counter: autograd may have saved it."""
        if (storage := self.storage()) is not None:
            own = whole.new_empty(0).set_(storage, *self.place)
            own.copy_(whole.reshape(own.shape))


class Run:
    """After an interrupt, `finish` goes on where it was.

    With `fills`, it computes every row without autograd, into the gaps of an earlier run.
    """

    unread: Collection[Node] = ()

    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[int, Tensor],
        host: Host,
        demand: Demand | None,
        fills: Mapping[tuple[Node, int], Gap] | None = None,
    ) -> None:
        self.plan, self.keeps = plan, fills is not None
        self.rows: Mapping[Node, LiveRows] = demand.rows if demand else {}
        self._checked = demand.to_check() if demand else set()
        self.gaps: dict[tuple[Node, int], Gap] = {}
        self.fastest, self.note, self.on_fallback = host.fastest, host.note, host.on_fallback
        self._inputs, self._fills, self._is_profiled = inputs, fills, torch_private.is_profiled()
        self._start()

    def _start(self) -> None:
        # Whether rows are skipped in a value that Python holds.
        self.leaves_gaps = any(node.base in self.rows for node in self.plan.visible)
        self.values = {node: self._inputs[node.number] for node in self.plan.inputs}
        # The values that Python holds.
        self.outputs: dict[Node, Tensor] = {}
        self.parts: dict[Any, Any] = {}
        self._tracked: list[Tensor] = []
        self._done = 0

    def track(self, *tensors: Tensor) -> None:
        self._tracked += tensors

    def finish(self) -> None:
        while self._done < len(self.plan.steps):
            node, run, plain, is_promised, ends = self.plan.steps[self._done]
            values = self.values
            operands = [values[each] for each in node.inputs]
            output = plain(*operands) if run is None else self._ours(node, run, plain, operands)
            if output is None or not self.inspect(node, output, operands):
                self.rows, self.gaps, self._checked = {}, {}, set()
                self._start()
                continue
            if is_promised:
                self._tracked.append(output)
                output = promises.as_promised(node, output, operands)
            if self._fills is not None or (self.leaves_gaps and node in self.rows):
                self._note_gaps(node, output, operands)
            self._tracked.clear()
            if node.is_visible and self._is_profiled:
                self.outputs[node], output = promises.unprofiled(output, node.base is not node)
            elif node.is_visible:
                self.outputs[node] = output
            values[node] = output
            self._done += 1
            for each in ends:
                del values[each]
        self.parts.clear()
        self.values.clear()

    def inspect(self, node: Node, output: Tensor, operands: list[Tensor]) -> bool:
        """False if the run must start again, with every row."""
        return node not in self._checked or is_finite(output)

    def _ours(self, node: Node, run: steps.Step, plain: Any, operands: list[Tensor]) -> Any:
        """None if the run must start again, with every row."""
        # The loss is told whether the rows that it ignores have been computed.
        rows = self.rows.get(node.inputs[0] if node.kind == "cross_entropy" else node)
        try:
            return run(self, rows, *operands)
        except Unfit:
            return None if self.rows else plain(*operands)
        except Exception as error:
            failure = error
        # If the operands are at fault, this raises PyTorch's own error. Otherwise we are.
        output = plain(*operands)
        self.on_fallback(node.options.get("operator", node.kind), failure)
        return None if self.rows else output

    def _note_gaps(self, node: Node, output: Tensor, operands: list[Tensor]) -> None:
        old = {torch_private.storage_address(each) for each in operands}
        is_snapshot = node.kind == "copy" and torch_private.is_copy_on_write(output)
        for place, tensor in enumerate((output, *self._tracked)):
            if self._fills is not None:
                if gap := self._fills.get((node, place)):
                    gap.fill(tensor)
            elif torch_private.storage_address(tensor) not in old or is_snapshot:
                where = tensor.storage_offset(), tensor.shape, tensor.stride()
                self.gaps[node, place] = Gap(weakref.ref(tensor.untyped_storage()), where)
