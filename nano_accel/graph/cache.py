"""The signatures and plans that this process has made. They hold no tensor and no model."""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
from collections.abc import Collection
from typing import Any

from nano_accel.graph.nodes import Graph
from nano_accel.graph.recorder import Signatures
from nano_accel.graph.run import Family, Plan

PRINT_VARIABLE = "NANO_ACCEL_PRINT_GRAPHS"
# In all the plans together.
_MOST_NODES = 60_000


class Cache:
    def __init__(self, passes: Collection[str]) -> None:
        self.signatures = Signatures(passes)
        self._plans: collections.OrderedDict[Any, Plan] = collections.OrderedDict()
        self._nodes, self._families, self._lock = 0, dict[int, Family](), threading.Lock()

    def plan(self, entries: list[Any], visible: Collection[int]) -> Plan:
        key = tuple(entries), tuple(visible)
        with self._lock:
            if (plan := self._plans.get(key)) is not None:
                self._plans.move_to_end(key)
                return plan
        graph = Graph(entries, visible)
        before = os.environ.get(PRINT_VARIABLE) and str(graph)
        plan = Plan(graph, key[0], self._families)
        if before:
            print(f"Recorded:\n{before}\n\nRewritten:\n{graph}\n", file=sys.stderr)
        with self._lock:
            self._nodes += len(entries) * (key not in self._plans)
            self._plans[key] = plan
            while self._nodes > _MOST_NODES:
                self._nodes -= len(self._plans.popitem(last=False)[0][0])
        return plan


# A rule asks which operators' passes are on.
for_passes = functools.lru_cache(maxsize=4)(Cache)
