"""One worker's share of a stage, forward and backward, in the engine that one process has."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.distributed.split import sync_batch_norm
from nano_accel.distributed.split.rows import Rows
from nano_accel.distributed.split.stage import Stage
from nano_accel.distributed.split.sync_batch_norm import Peers, WholeBatch
from nano_accel.engine.job import Job, Join
from nano_accel.graph import deferred
from nano_accel.graph.engine import Replay
from nano_accel.hooks import seats
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.hooks.chain import Order
from nano_accel.ops import fused_norm
from nano_accel.system import torch_private
from nano_accel.system.patching import patched


@dataclasses.dataclass
class Kept:
    """What a share's backward needs. It holds no output's memory."""

    stage: Stage
    leaves: Sequence[Tensor]
    # By their places, the edges of the outputs that have a gradient.
    roots: dict[int, Any]
    # Each output's version counter.
    counters: list[Tensor]


class Share:
    """`job` has its passes applied, and hooks of its own."""

    def __init__(self, job: Job, rows: Rows, peers: Peers) -> None:
        self.job, self.rows, self._peers, self._exchanges = job, rows, peers, False
        self._origins: dict[str, nn.Module] = collections.defaultdict(nn.Module)
        job.hooks.calls.models.add(Order.SYNC_BATCH_NORM, self._synchronised)

    def forward(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Kept]:
        """It updates copies of the inputs that the stage writes to, which are among the leaves."""
        own = [x.clone() if place in stage.written else x for place, x in enumerate(inputs)]
        leaves = [
            # As parameters, they are what passes look for in a model.
            nn.Parameter(x.detach(), port.meta.requires_grad and stage.mode.learns)
            for x, port in zip(own, stage.inputs, strict=True)
        ]

        batches: dict[int, WholeBatch] = {}
        normalise = functools.partial(self._as_layer, batches, []) if _exchanges(stage) else None

        def run(*given: Tensor) -> list[Tensor]:
            return stage.run(given, self.rows, normalise)

        with (
            patched(fused_norm.local, "batches", batches),
            patched(self, "_exchanges", _exchanges(stage)),
            stage.mode.entered(),
        ):
            with self._seated():
                is_opaque = _exchanges(stage) or stage.written or stage.tables
                compiled = None if is_opaque else self.job.compiled(stage.key, run, leaves)
                outputs = compiled(*leaves) if compiled else self.call(run, leaves, stage.model)
            learning = [n for n, port in enumerate(stage.outputs) if port.meta.requires_grad]
            roots = {n: torch_private.edge_of(outputs[n]) for n in learning}
        counters = [*map(torch_private.version_counter, outputs)] if roots else []
        return [each.detach() for each in outputs], Kept(stage, leaves, roots, counters)

    def backward(
        self,
        kept: Kept,
        grads: Mapping[int, Tensor],
        retains: bool,
        give: Callable[[int, Tensor | None], None],
    ) -> None:
        """`give` gets the gradient of each input that is reached, as soon as it is whole."""
        waiting = {id(kept.leaves[place]): place for place in kept.stage.reached(grads)}
        leaves = [kept.leaves[place] for place in waiting.values()]

        def hand_over(leaf: Tensor) -> None:
            grad, leaf.grad = leaf.grad, None
            give(waiting.pop(id(leaf)), grad)

        with self._seated(), contextlib.ExitStack() as hooks:
            for leaf in leaves:
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(hand_over))
            roots = [kept.roots[place] for place in grads]
            torch_private.accumulate(roots, [*grads.values()], leaves, retains)
        for place in waiting.values():
            give(place, None)

    def call(
        self, run: Callable[..., list[Tensor]], inputs: Collection[Tensor], model: str
    ) -> list[Tensor]:
        """`run(*inputs)`, as a call of the model of that name."""
        calls, module = self.job.hooks.calls, _Model(self._origins[model], run, inputs)
        with self._seated():
            return calls.models.around(calls.run)(module, tuple(inputs), {})

    @contextlib.contextmanager
    def _seated(self) -> Iterator[None]:
        with seats.taken(self.job.hooks), torch_private.observed_anew():
            yield

    def _as_layer(
        self,
        batches: dict[int, WholeBatch],
        weights: list[Tensor],
        step: int,
        args: Args,
        kwargs: Kwargs,
    ) -> Tensor:
        """A BatchNorm over all the workers. It gets a weight of its own, by which it is known."""
        call = sync_batch_norm.Call(*args, **kwargs)
        deferred.resolve([call.weight])
        with torch_private.unobserved():
            if call.weight is not None:
                weight = call.weight.view_as(call.weight)
            else:
                like = call.bias if call.running_mean is None else call.running_mean
                dtype = (call.input if like is None else like).dtype
                weight = torch.ones(call.input.shape[1], dtype=dtype, device="cpu")
        weights.append(weight)  # so that its id stays its own
        batches[id(weight)] = WholeBatch(f"step {step}", self._peers, self.job.hooks.calls, Join())
        return F.batch_norm(*call._replace(weight=weight))

    def _synchronised(self, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self._exchanges:
            return proceed(module, args, kwargs)
        with self.job.hooks.calls.functions.adding(Order.SYNC_BATCH_NORM, self._normalise):
            return proceed(module, args, kwargs)

    def _normalise(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """One that the graph has not taken."""
        call = sync_batch_norm.training_call(function, args, kwargs)
        if call is None or not (batch := fused_norm.local.batch_of(call.weight)):
            return proceed(function, args, kwargs)
        self.job.hooks.settle()  # the norms before it exchange first, as in every worker
        return batch.normalise(call.input, **call.options)


def _exchanges(stage: Stage) -> bool:
    return stage.has_norm and stage.synchronises


class _Model(Replay):
    """A new one for each call, since passes remember what they have found in a model."""

    def __init__(
        self, origin: nn.Module, run: Callable[..., list[Tensor]], inputs: Collection[Tensor]
    ) -> None:
        super().__init__(origin)
        self._run, self._inputs = run, inputs

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return iter(self._inputs)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self._run(*inputs)
        deferred.resolve(outputs)  # with every row: the weights may change before they are read
        return outputs
