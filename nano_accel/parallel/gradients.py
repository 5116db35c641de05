"""Averages gradients over the workers before `backward` or `autograd.grad` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel import torch_private
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.job import Job
from nano_accel.parallel.rows import summed
from nano_accel.patching import patched

_NONE, _DENSE, _SPARSE = range(3)


class Gradients:
    """What the two data modes have in common. Earlier gradients are equal on all the workers,
    so averaging a leaf's whole `grad` is right while accumulating too."""

    def __init__(self, job: Job) -> None:
        assert job.group is not None
        self.job, self.group = job, job.group
        self._deferring = False
        self._owed: dict[int, Tensor] = {}
        self._watching = contextlib.ExitStack()
        self._reached: dict[int, Tensor] | None = None
        self._hooks = contextlib.ExitStack()

    def run(self, proceed: Proceed, request: Request) -> tuple[Any, list[Tensor] | None]:
        """Runs the engine. Also gives the leaves that it reached; None for a run inside a run."""
        if self._reached is not None:
            # Checkpointing. The other leaves of its graph are copies of this worker's rows.
            self._reach([leaf for leaf in request.leaves() if isinstance(leaf, nn.Parameter)])
            return proceed(request), None
        self._reached = {}
        try:
            with self._hooks:
                self._reach(request.leaves())
                return proceed(request), list(self._reached.values())
        finally:
            self._reached = None

    def owe(self, leaves: Sequence[Tensor]) -> None:
        """Averages the gradients of `leaves`: now, or inside `no_sync` when one is first read."""
        self._owed.update((id(leaf), leaf) for leaf in leaves)
        if not self._deferring:
            self.settle()
            return
        self._watching.close()
        plain: Any = Tensor.grad

        def read(tensor: Tensor) -> Any:
            if id(tensor) in self._owed:
                self.settle()
            return plain.__get__(tensor)

        grad = property(read, plain.__set__, plain.__delete__)
        self._watching.enter_context(patched(Tensor, "grad", grad))

    def settle(self) -> None:
        leaves = self.forget()
        if not leaves:
            return
        averaged = self.average([leaf.grad for leaf in leaves], leaves, in_place=True)
        for leaf, grad in zip(leaves, averaged, strict=True):
            if grad is not leaf.grad:
                leaf.grad = grad

    def forget(self) -> list[Tensor]:
        self._watching.close()
        owed, self._owed = self._owed, {}
        return list(owed.values())

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def average(
        self, grads: Sequence[Tensor | None], leaves: Sequence[Any], in_place: bool = False
    ) -> list[Tensor | None]:
        """A gradient that is None on every worker stays None."""
        group = self.group
        grads = [None if group.idle else grad for grad in grads]
        own = bytes(_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in grads)
        kinds = group.gather_objects(own, f"averaging {len(grads)} gradients")
        scale = 1 / group.active
        results: list[Tensor | None] = []
        plain = []
        for grad, leaf, *each in zip(grads, leaves, *kinds, strict=True):
            if _DENSE in each:
                grad = torch.zeros_like(leaf) if grad is None else grad.to_dense()
                if grad.requires_grad:
                    with torch.enable_grad():
                        grad = summed(grad, group, scale)
                else:
                    grad = grad if in_place else grad.clone()
                    plain.append(grad)
            elif _SPARSE in each:
                grad = self._sparse_sum(grad, leaf) * scale
            results.append(grad)
        group.sum(plain, "averaging gradients", scale)
        return results

    def _sparse_sum(self, grad: Tensor | None, leaf: Tensor) -> Tensor:
        own = None if grad is None else grad.detach().coalesce()
        sent = None if own is None else (own.indices().clone(), own.values().clone())
        parts = [part for part in self.group.gather_objects(sent, "sparse gradients") if part]
        indices, values = torch.cat([i for i, _ in parts], 1), torch.cat([v for _, v in parts])
        return torch.sparse_coo_tensor(
            indices, values, leaf.shape, check_invariants=False
        ).coalesce()

    def _reach(self, leaves: Sequence[Tensor]) -> None:
        assert self._reached is not None
        for leaf in leaves:
            if id(leaf) not in self._reached and id(leaf) not in self.job.sharded:
                self._reached[id(leaf)] = leaf
                if any(torch_private.tensor_hooks(leaf)) and self.is_common(leaf):
                    self._average_before_hooks(leaf)

    def is_common(self, leaf: Tensor) -> bool:
        """Whether every worker holds this same tensor."""
        return not self.group.alone

    def _average_before_hooks(self, leaf: Tensor) -> None:
        """The user's hooks may clip or step, so they must see the true gradient."""
        handle = leaf.register_hook(lambda grad: self.average([grad], [leaf])[0])
        self._hooks.enter_context(handle)
        table = torch_private.tensor_hooks(leaf)[0]
        for key in list(table)[:-1]:
            table[key] = table.pop(key)
