"""Finds out whether a model call can be shared, by trying it whole and on this worker's rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.autotune import timer
from nano_accel.distributed.split import compare
from nano_accel.distributed.split.lockstep import Lockstep, Recording
from nano_accel.distributed.split.plan import Output, Plan, Refusal, shortest_cycle
from nano_accel.distributed.split.rows import Rows, stride_order
from nano_accel.distributed.split.sharded_call import ShardedCall, run_on_all_workers
from nano_accel.distributed.split.trial import Surroundings, is_dense
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.hooks.chain import Order
from nano_accel.system import pytree, random_state, torch_private
from nano_accel.system.rollback import Effects
from nano_accel.system.snapshot import Snapshot

_TRIES_FOR_A_DIMENSION = 6
_RETURN_IT = "Return that from the call, and keep it in the loop."


def can_hold_rows(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.dim() > 0 and not isinstance(tensor, nn.Parameter)


def batch_size(inputs: list[Tensor], dims: tuple[int | None, ...]) -> int:
    return next(t.shape[dim] for t, dim in zip(inputs, dims, strict=True) if dim is not None)


def _ways_to_slice(inputs: list[Tensor], workers: int) -> Iterator[tuple[int | None, ...]]:
    """The likeliest first: the batch is the first input's first dimension, or else its second."""
    first = next(filter(can_hold_rows, inputs))
    for lead, batch in enumerate(first.shape[:2]):
        if batch < workers:
            continue
        options: list[list[int | None]] = []
        for tensor in inputs:
            sizes = tensor.shape if can_hold_rows(tensor) else ()
            dims = [dim for dim in (lead, 1 - lead) if dim < len(sizes) and sizes[dim] == batch]
            options.append([lead] if tensor is first else [*dims, None])
        # Those that depart from the likeliest for the fewest inputs come first.
        choices = itertools.islice(itertools.product(*map(enumerate, options)), 512)
        ranked = sorted(choices, key=lambda choice: sum(place > 0 for place, _ in choice))
        for choice in ranked[:_TRIES_FOR_A_DIMENSION]:
            yield tuple(dim for _, dim in choice)


class Check:
    """The workers check together, and reach the same verdict. It is evidence, not a proof."""

    def __init__(self, job: Job, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        assert job.group is not None
        self._calls, self._group, self._module = job.hooks.calls, job.group, module
        self._sharded = job.sharded
        self._arguments = args, kwargs
        self._inputs = pytree.tensors(self._arguments)
        self._surroundings = Surroundings(module, args, kwargs)
        self._wholes: dict[int, tuple[Recording, Any, Effects]] = {}

    def run(self, earlier: Plan | None) -> Plan | str:
        """A plan that fits this call, or the reason why there is none."""
        plans = [Plan(dims) for dims in _ways_to_slice(self._inputs, self._group.size)]
        if earlier is not None:
            plans = [earlier, *(plan for plan in plans if plan.dims != earlier.dims)]
        reasons = []
        for plan in plans:
            rows = Rows(self._group, batch_size(self._inputs, plan.dims))
            if rows.batch not in self._wholes:
                whole, reason = run_on_all_workers(
                    self._group, functools.partial(self._record, rows)
                )
                if whole is None:
                    return str(reason)
                self._wholes[rows.batch] = whole
            _, reason = run_on_all_workers(self._group, functools.partial(self._follow, plan, rows))
            if reason is None and self._wholes[rows.batch][0].has_custom_backward:
                _, reason = run_on_all_workers(
                    self._group, functools.partial(self._backward, plan, rows)
                )
            elif reason is None and min(rows.counts) == 1 and torch.is_grad_enabled():
                _, reason = run_on_all_workers(
                    self._group, functools.partial(self._one_row, plan, rows)
                )
            if reason is None:
                plan.batches.add(rows.batch)
                return plan
            reasons.append(reason)
        return reasons[0]

    def _fresh_arguments(self) -> tuple[Args, Kwargs]:
        """Copies without a history, so that a trial can't write to the inputs or their graph."""

        @functools.cache
        def fresh(tensor: Tensor) -> Tensor:
            if not can_hold_rows(tensor):
                return tensor
            return tensor.detach().requires_grad_(tensor.requires_grad).clone()

        return pytree.map_tensors(fresh, self._arguments)

    def _record(self, rows: Rows) -> tuple[Recording, Any, Effects]:
        calls, recording = self._calls, Recording(rows, self._surroundings)
        args, kwargs = self._fresh_arguments()
        given = [t for t in pytree.tensors((args, kwargs)) if can_hold_rows(t)]
        versions = [torch_private.version(tensor) for tensor in given]
        containers = Snapshot(_branches((args, kwargs)))
        with (
            self._surroundings.trial(),
            # No backward will follow, so nothing is kept for one.
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            calls.functions.adding(Order.DATA_PARALLEL, recording.track),
        ):
            output = calls.run(self._module, args, kwargs)
            changed = containers.changes()
        if changed or versions != [torch_private.version(tensor) for tensor in given]:
            raise Refusal("it changes its arguments in place", "Let it work on a copy.")
        return recording, output, self._surroundings.effects

    def _follow(self, plan: Plan, rows: Rows) -> None:
        recording, whole, effects = self._wholes[rows.batch]
        lockstep = Lockstep(self._calls, plan, recording)
        with self._surroundings.trial():
            output = lockstep.call(self._calls.run, self._module, *self._fresh_arguments())
        own_effects = self._surroundings.effects
        self._compare_effects(own_effects, effects)
        plan.latest_ending = _ending(lockstep, output, whole)
        plan.endings[lockstep.ending_key(pytree.tensors(output, objects=True))] = plan.latest_ending
        plan.steps |= {site: shortest_cycle(steps) for site, steps in lockstep.steps.items()}
        plan.changes = _distinct([*plan.changes, *(each.owner for each in own_effects.changes)])
        plan.writes = _distinct([*plan.writes, *(target for target, _ in own_effects.writes)])
        plan.other_generators |= self._surroundings.drew_from_python()

    def _compare_effects(self, own: Effects, whole: Effects) -> None:
        if not random_state.same(own.generators, whole.generators):
            raise Refusal(
                "it draws random numbers for its samples outside torch",
                "Draw with torch's own functions, or pass the numbers as an argument.",
            )
        mine, theirs = (
            {(id(change.owner), change.aspect): change.new for change in each.changes}
            | {(id(target), "contents"): new for target, new in each.writes}
            for each in (own, whole)
        )
        for key in mine | theirs:
            new, expected = mine.get(key), theirs.get(key)
            if not compare.same_tree(new, expected):
                place = self._surroundings.paths.get(key[0], "the globals")
                named = new if isinstance(new, dict) else expected
                if isinstance(named, dict):
                    place = f"{', '.join(named)} of {place}"
                raise Refusal(f"it stores something from the batch in {place}", _RETURN_IT)

    def _one_row(self, plan: Plan, rows: Rows) -> None:
        """One row is contiguous where several are not, so PyTorch may save it without a copy."""
        leaves = [t for t in self._surroundings.tensors if t.is_leaf and t.requires_grad]
        leaves = [t for t in leaves if id(t) not in self._sharded]
        leaves = [leaf for leaf in leaves if not any(torch_private.tensor_hooks(leaf))]
        with self._surroundings.trial():
            sharded = ShardedCall(self._calls, rows, plan)
            output = sharded.call(self._calls.run, self._module, *self._fresh_arguments())
            try:
                backward = functools.partial(timer.differentiate, leaves=leaves, retain_graph=True)
                self._calls.in_backward(backward, pytree.tensors(output, objects=True))
            except RuntimeError as error:
                if "modified by an inplace operation" in str(error):
                    raise Refusal(
                        "on one row, it changes a tensor in place that backward needs",
                        "Give each worker two rows or more, or write `x = x + y` for `x += y`.",
                    ) from None

    def _backward(self, plan: Plan, rows: Rows) -> None:
        """A custom backward may mix samples or clip, and no forward comparison would show it."""
        leaves = [t for t in self._surroundings.tensors if t.is_leaf and t.requires_grad]
        if any(table for leaf in leaves for table in torch_private.tensor_hooks(leaf)):
            raise Refusal("it has both gradient hooks and a custom backward", "Remove the hooks.")

        def shared(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            sharded = ShardedCall(self._calls, rows, plan)
            return sharded.gather(sharded.call(self._calls.run, module, args, kwargs))

        whole, own = (self._gradients(call, leaves) for call in (self._calls.run, shared))
        scale = max(map(compare.largest, whole), default=0.0)
        if len(own) != len(whole) or not all(
            compare.close(mine, theirs, scale) for mine, theirs in zip(own, whole, strict=True)
        ):
            raise Refusal(
                "the backward of a custom autograd function depends on the whole batch",
                "Apply that function outside the model's call.",
            )

    def _gradients(self, call: Any, leaves: list[Tensor]) -> list[Tensor]:
        args, kwargs = self._fresh_arguments()
        inputs = [t for t in pytree.tensors((args, kwargs)) if t.grad_fn is not None]
        generator = torch.Generator().manual_seed(0)
        with self._surroundings.trial():
            for tensor in leaves:
                tensor.grad = None
            for tensor in inputs:
                tensor.retain_grad()
            outputs = pytree.tensors(call(self._module, args, kwargs), objects=True)
            outputs = [tensor for tensor in outputs if tensor.requires_grad]
            seeds = [torch.randn(t.shape, dtype=t.dtype, generator=generator) for t in outputs]
            if outputs:
                torch.autograd.backward(outputs, seeds, retain_graph=True)
            common = [t for t in (*leaves, *inputs) if id(t) not in self._sharded]
            return [t.grad.to_dense() for t in common if t.grad is not None]


def _ending(lockstep: Lockstep, output: Any, whole: Any) -> tuple[Output | None, ...]:
    refusal = Refusal(
        "its output is not made of one row for each sample",
        "Return tensors, and build anything else from them in the loop.",
    )
    mine, theirs = (pytree.leaves(tree, objects=True) for tree in (output, whole))
    if len(mine) != len(theirs):
        raise refusal
    places: list[Output | None] = []
    for own, expected in zip(mine, theirs, strict=True):
        place = None
        if isinstance(own, Tensor) and isinstance(expected, Tensor):
            layout = lockstep.layout_of(own)
            if layout is not None and layout in lockstep.rows.layouts(own.shape, expected.shape):
                place = Output(layout, stride_order(expected))
                expected = lockstep.rows.take(expected.detach(), layout)
            places.append(place)
        if not (compare.close(own, expected) if place else compare.same_leaf(own, expected)):
            raise refusal
    return tuple(places)


def _branches(tree: Any) -> list[Any]:
    """The containers in `tree` that hold tensors. A shared call is given copies of them."""
    if isinstance(tree, Tensor) or not pytree.tensors(tree):
        return []
    inner = [*tree] if isinstance(tree, (list, tuple)) else []
    inner += tree.values() if isinstance(tree, dict) else getattr(tree, "__dict__", {}).values()
    return [tree, *(branch for part in inner for branch in _branches(part))]


def _distinct(objects: list[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())
