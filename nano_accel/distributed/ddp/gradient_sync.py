"""Whole-batch mode's all-reduce (the mean) of the gradients, before `backward` returns."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.distributed.comm.all_reduce import all_reduced
from nano_accel.distributed.ddp import matching, touched_rows
from nano_accel.distributed.ddp.buckets import Buckets
from nano_accel.engine.job import Job
from nano_accel.hooks import patches
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.system import torch_private
from nano_accel.system.patching import patched

_NONE, _DENSE, _SPARSE = range(3)


class GradientSync:
    """Earlier gradients are equal on all the workers, so averaging a leaf's whole `grad` is right
    while accumulating too. `adopt` makes parameters equal that the function has made."""

    def __init__(self, job: Job, adopt: Callable[[Sequence[Tensor]], None]) -> None:
        assert job.group is not None
        self.job, self.group = job, job.group
        self._adopt, self._deferring = adopt, False
        # Parameters that the function made and did not give to `setup`.
        self._unregistered: dict[int, Tensor] = {}
        self._pending: dict[int, Tensor] = {}
        self._grad_patch = contextlib.ExitStack()
        self._graph_leaves: dict[int, Tensor] | None = None
        self._hooks = contextlib.ExitStack()
        # The only rows in which the workers' gradients differ, if that is known: for the pending
        # leaves, and for the latest backward.
        self._rows: dict[int, list[Tensor] | None] = {}
        self._new_rows: dict[int, list[Tensor] | None] = {}
        # After a backward under `local()`, earlier gradients may differ anywhere.
        self.has_run_alone = False
        self._overlaps = getattr(self.group, "overlaps", False)
        self._early: set[int] = set()

    def run(self, proceed: Proceed, request: Request) -> tuple[Any, list[Tensor] | None]:
        """Runs the engine. Also gives the leaves of its graph; None for a run inside a run."""
        if self._graph_leaves is not None:
            # Checkpointing. The other leaves of its graph are copies of this worker's rows.
            leaves = [leaf for leaf in request.leaves() if isinstance(leaf, nn.Parameter)]
            self._average_before_hooks(self._record_leaves(leaves))
            self._new_rows.update((id(leaf), None) for leaf in leaves)
            return proceed(request), None
        self._graph_leaves, self._early = {}, set()
        try:
            with self._hooks:
                hooked = self._record_leaves(request.leaves())
                self._record_touched_rows(request)
                buckets = self._start_buckets(request)
                if hooked and not matching.have_one_graph(self.group, request, self.known()):
                    result = self._run_hooks_last(proceed, request, hooked)
                else:
                    self._average_before_hooks(hooked)
                    result = proceed(request)
            self._early = buckets.finish() if buckets else set()
            return result, list(self._graph_leaves.values())
        finally:
            self._graph_leaves = None

    def known(self) -> list[Tensor]:
        own = {id(each): each for each in self.job.parameters() if id(each) not in self.job.sharded}
        return [*(own | self._unregistered).values()]

    def matched(self, leaves: Sequence[Tensor], request: Request) -> list[Tensor]:
        """As `find_unused_parameters` in DDP. A parameter that no rank used keeps its gradient."""
        known, reached = self.known(), set(map(id, leaves))
        listed = set(map(id, known))
        new = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in listed]
        own = bytes(id(parameter) in reached for parameter in known)
        used = self.group.all_gather_object(
            own, f"backward, with {len(known) + len(new)} parameters"
        )
        unregistered = matching.by_first_use(new, request)
        self._adopt(unregistered)
        self._unregistered |= {id(leaf): leaf for leaf in unregistered}
        found = zip(known, *used[: self.job.join.active(self.group)], strict=True)
        return [parameter for parameter, *flags in found if any(flags)] + unregistered

    def queue_average(self, leaves: Sequence[Tensor]) -> None:
        """Averages the gradients of `leaves`: now, or inside `no_sync` when one is first read."""
        for leaf in leaves:
            key = id(leaf)
            if key not in self._early:
                old = self._rows.get(key) if key in self._pending else []
                new = self._new_rows.get(key)
                self._pending[key] = leaf
                self._rows[key] = None if old is None or new is None else old + new
        if self._deferring:
            self._average_on_read()
        else:
            self.flush()

    def _average_on_read(self) -> None:
        self._grad_patch.close()
        plain: Any = Tensor.grad

        def read(tensor: Tensor) -> Any:
            if id(tensor) in self._pending:
                self.flush()
            return plain.__get__(tensor)

        grad = property(read, plain.__set__, plain.__delete__)
        self._grad_patch.enter_context(patches.wrap("Tensor.grad", lambda _: grad))

    def flush(self) -> None:
        rows, leaves = self._rows, self.forget()
        if not leaves:
            return
        grads = [leaf.grad for leaf in leaves]
        averaged = self.average(grads, leaves, [rows[id(leaf)] for leaf in leaves])
        for leaf, grad in zip(leaves, averaged, strict=True):
            if grad is not leaf.grad:
                leaf.grad = grad

    def forget(self) -> list[Tensor]:
        self._grad_patch.close()
        pending, self._pending, self._rows = self._pending, {}, {}
        return list(pending.values())

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        with patched(self, "_deferring", True):
            yield

    def average(
        self, grads: Sequence[Tensor | None], leaves: Sequence[Any], rows: Sequence[Any] = ()
    ) -> list[Tensor | None]:
        """A gradient that is None on every worker stays None.

        With `rows`, each one's touched rows or None, the gradients are changed in place.
        """
        group = self.group
        grads = [None if self.job.join.is_joined else grad for grad in grads]
        own = bytes(_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in grads)
        touched = {
            i: torch.cat(each)
            for i, each in enumerate(rows)
            if each and not self.job.join.is_joined
        }
        summary = own, {place: len(indices) for place, indices in touched.items()}
        summaries = group.all_gather_object(summary, f"averaging {len(grads)} gradients")
        kinds, counts = zip(*summaries, strict=True)
        scale = 1 / self.job.join.active(group)
        results: list[Tensor | None] = []
        plain, picked = [], []
        for place, (grad, leaf, *each) in enumerate(zip(grads, leaves, *kinds, strict=True)):
            if _DENSE in each:
                grad = torch.zeros_like(leaf) if grad is None else grad.to_dense()
                if grad.requires_grad:
                    with torch.enable_grad():
                        grad = all_reduced(grad, group, scale)
                elif place in touched and 2 * sum(c.get(place, math.inf) for c in counts) < len(
                    leaf
                ):
                    indices = self._union(touched[place], [count[place] for count in counts])
                    plain.append(grad.index_select(0, indices))
                    picked.append((grad, indices, plain[-1]))
                else:
                    grad = grad if rows else grad.clone()
                    plain.append(grad)
            elif _SPARSE in each:
                grad = self._sparse_sum(grad, leaf) * scale
            results.append(grad)
        group.all_reduce(plain, "averaging gradients", scale)
        for grad, indices, mean in picked:
            grad.index_copy_(0, indices, mean)
        return results

    def _union(self, own: Tensor, counts: list[int]) -> Tensor:
        everyone = own.new_empty(sum(counts))
        parts = everyone.split(counts)
        parts[self.group.rank].copy_(own)
        self.group.all_gather(parts, "the touched rows of a table")
        return everyone.unique()

    def _record_touched_rows(self, request: Request) -> None:
        assert self._graph_leaves is not None
        self.has_run_alone |= self.group.alone
        tables = [
            leaf
            for leaf in self._graph_leaves.values()
            if touched_rows.is_table(leaf) and not any(torch_private.tensor_hooks(leaf))
            if not self.has_run_alone or (id(leaf) not in self._pending and leaf.grad is None)
        ]
        self._new_rows = dict(touched_rows.touched_rows(request, tables))

    def _start_buckets(self, request: Request) -> Buckets | None:
        group = self.group
        is_usual = request.accumulates and not (request.create_graph or request.inputs)
        if not (self._overlaps and is_usual) or self._deferring:
            return None
        nodes = request.nodes()
        if group.alone or self.job.join.joined:
            return None
        self.flush()
        if not matching.have_one_graph(group, request, self.known()):
            return None
        indices = {
            id(parameter): place
            for place, parameter in enumerate(self.job.parameters())
            if id(parameter) not in self.job.sharded and id(parameter) not in self._new_rows
            if not any(torch_private.tensor_hooks(parameter))
        }
        buckets = Buckets(group, indices)
        self._hooks.enter_context(buckets.hooked(nodes))
        return buckets

    def _sparse_sum(self, grad: Tensor | None, leaf: Tensor) -> Tensor:
        own = None if grad is None else grad.detach().coalesce()
        sent = None if own is None else (own.indices().clone(), own.values().clone())
        parts = [part for part in self.group.all_gather_object(sent, "sparse gradients") if part]
        indices, values = torch.cat([i for i, _ in parts], 1), torch.cat([v for _, v in parts])
        return torch.sparse_coo_tensor(
            indices, values, leaf.shape, check_invariants=False
        ).coalesce()

    def _record_leaves(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Records the leaves, and gives the new ones among them whose hooks need an average."""
        assert self._graph_leaves is not None
        new = {
            id(t): t
            for t in leaves
            if not (id(t) in self._graph_leaves or id(t) in self.job.sharded)
        }
        self._graph_leaves |= new
        return [
            t for t in new.values() if any(torch_private.tensor_hooks(t)) and self._is_common(t)
        ]

    def _is_common(self, leaf: Tensor) -> bool:
        """Whether every worker holds this same tensor."""
        return isinstance(leaf, nn.Parameter) and not self.group.alone

    def _average_before_hooks(self, leaves: Sequence[Tensor]) -> None:
        """The user's hooks may clip or step, so they must see the true gradient."""
        for leaf in leaves:
            handle = leaf.register_hook(functools.partial(self._average_one, leaf))
            self._hooks.enter_context(handle)
            table = torch_private.tensor_hooks(leaf)[0]
            for key in list(table)[:-1]:
                table[key] = table.pop(key)

    def _average_one(self, leaf: Tensor, grad: Tensor | None) -> Tensor | None:
        return self.average([grad], [leaf])[0]

    def _run_hooks_last(self, proceed: Proceed, request: Request, hooked: list[Tensor]) -> Any:
        """Workers with different graphs reach the hooks in different orders, so those wait."""
        leaves = self.matched(hooked, request)
        with contextlib.ExitStack() as undo:
            for leaf in leaves:
                for table in torch_private.tensor_hooks(leaf):
                    undo.callback(table.update, dict(table))
                    table.clear()
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            result = proceed(request)
            given = {} if request.accumulates else dict(zip(request.inputs, result, strict=True))
            grads = [given.get(leaf, leaf.grad) for leaf in leaves]
        for leaf, grad in reversed([*zip(leaves, self.average(grads, leaves), strict=True)]):
            if grad is not None:
                found = proceed(request._replace(roots=(leaf,), seeds=(grad,), inputs=(leaf,)))
                given[leaf] = found and found[0]
        return result if request.accumulates else tuple(given[each] for each in request.inputs)
