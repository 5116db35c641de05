"""The kernels that one call has chosen for the graph's steps, and whether a tape has the same."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from nano_accel.autotune.tuner import repeating
from nano_accel.engine.job import Job
from nano_accel.graph.walk import Notes
from nano_accel.hooks import seats
from nano_accel.hooks.chain import Order
from nano_accel.ops import fused_norm
from nano_accel.ops.candidates import Fastest, Offer
from nano_accel.report import add_counts
from nano_accel.system.patching import patched


class Choices:
    """As `graph.walk.Choices`. `passes` has the names of the operators whose passes are on."""

    def __init__(self, job: Job, passes: Collection[str]) -> None:
        self._job, self._calls, self._passes = job, job.hooks.calls, passes
        # How many large products there have been. A tape counts as several.
        self.products = 0
        # By a graph's call and the kind of its operands: the fastest, and whether there was any.
        # And by a tape's notes, whether they hold.
        self.known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def fastest(self, operator: str, call: object, kind: Hashable, offer: Offer) -> Any:
        if self._calls.refinements:  # those depend on the very weight
            return self._anew(operator, call, kind, offer)
        if (ways := self.known.get(call)) is None:
            ways = self.known[call] = {}
        if kind in ways:
            self.products += ways[kind][1]
        else:
            before = self.products
            ways[kind] = self._anew(operator, call, kind, offer), self.products - before
        return ways[kind][0]

    def _anew(self, operator: str, call: object, kind: Hashable, offer: Offer) -> Any:
        found = offer() if operator in self._passes else None
        self.products += found is not None
        return found and self._calls.fastest(operator, found)

    def setting(self) -> Hashable | None:
        config, hooks = self._job.config, self._job.hooks
        if "plans" in config.disable or self._calls.refinements or fused_norm.local.batches:
            return None
        if Order.DATA_PARALLEL in hooks.backward:  # it orders weights by the nodes that use them
            return None
        return config.precision, frozenset(config.disable), hooks.arithmetics

    @contextlib.contextmanager
    def repeating(self, notes: Notes, is_counted: bool) -> Iterator[Fastest]:
        report = self._job.report
        with (
            seats.retaken(self._job.hooks),
            patched(self._calls, "refinements", {}),
            patched(report, "operators", operators := dict[str, int]()),
            patched(report, "uses", uses := dict[str, int]()),
            repeating(notes.choices),
        ):
            yield self._anew
        if is_counted:
            notes.counts = operators, uses
            self._add(notes)

    def agrees_with(self, notes: Notes) -> bool:
        if (agrees := self.known.get(notes)) is None:
            agrees = self._job.tuner.would_repeat(notes.choices)
            if agrees:  # otherwise the choices may only be missing so far
                self.known[notes] = True
        return agrees

    def count(self, notes: Notes) -> None:
        self._add(notes)
        self._job.report.count("tapes")
        self.products += 2

    def _add(self, notes: Notes) -> None:
        operators, uses = notes.counts
        add_counts(self._job.report.operators, operators)
        add_counts(self._job.report.uses, uses)
