"""Records each model call as a graph, which is rewritten and then run. The engine is in graph/."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.autotune import magnitude
from nano_accel.engine.job import Job, record_failure
from nano_accel.graph import barriers, deferred
from nano_accel.graph.engine import Engine
from nano_accel.graph.recorder import Recorder
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.ops import frozen
from nano_accel.ops.candidates import Candidates
from nano_accel.passes.interface import Automatic
from nano_accel.passes.no_op_cache import NoOpCache
from nano_accel.system import interrupts, native_library

# The graph does these too, but they are no operators.
_OTHER_USES = "channels_last", "skipped_rows"


class Graph(Automatic):
    name = "graph"
    conflicts = "compile", "use_ipex"

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision in (torch.float64, torch.float16, torch.bfloat16):
            return "it is for float32"
        return native_library.why_missing()

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with barriers.Barriers() as patched, frozen.cache.held():
            host = _Host(job, patched)
            job.hooks.calls.models.add(Order.GRAPH, host.call)
            job.hooks.settle = host.settle
            patched.enter_context(barriers.guarded(host.settle))
            with job.reporting_use(self.name, lambda: host.reason):
                try:
                    yield "model calls are recorded, fused, and spared the rows that nothing reads"
                finally:
                    host.engine.close()


class _Host:
    def __init__(self, job: Job, patched: barriers.Barriers) -> None:
        self._job, self._calls, self._barriers = job, job.hooks.calls, patched
        self._passes = {*job.report.applied}
        self._no_ops, self._recorder = NoOpCache(self._calls), None
        self.engine = Engine(self, self._passes, self._timed)
        # What the running call has done, and the kinds of call in which that was not worth it.
        self._products, self._has_fused = 0, False
        self._meagre: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self.reason = "no float32 model call was large enough"

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        deferred.resolve((*args, *kwargs.values()))  # they may be another thread's
        calls, kind = self._calls, self._no_ops.kind(module, args, kwargs)
        if kind is None:
            return proceed(module, args, kwargs)
        learns = torch.is_grad_enabled()
        if not learns and self._meagre.get(module, {}).get(_roughly(kind), kind) != kind:
            # The recorded kind itself stays here, since the kernels' pass saw no work in it.
            return proceed(module, args, kwargs)
        model = self.engine.model(module)
        if (
            reason := self._obstacle(module)
            or model.habits.needs_plain * "it has a second derivative"
        ):
            self.reason, calls.worked = reason, True  # the next call may be free to
            return proceed(module, args, kwargs)
        if self._barriers.lacks_dynamo():
            interrupts.held(self._barriers.cover_dynamo)
        self._recorder = recorder = model.start()  # type: ignore[assignment]
        has_returned, self._products, self._has_fused = False, 0, False
        try:
            with calls.functions.adding(Order.GRAPH, recorder.function):
                output = proceed(module, args, kwargs)
            has_returned = True
        finally:
            self._recorder = None
            model.end(recorder.recording, has_returned)
        self._no_ops.worked = recorder.has_deferred
        self._no_ops.ended(module, kind)
        if not (learns or self._has_fused or self._products > 1):
            self._meagre.setdefault(module, {})[_roughly(kind)] = kind
        if recorder.has_deferred:
            self._job.report.count(Graph.name)
        return output

    def _obstacle(self, module: nn.Module) -> str | None:
        if self._calls.functions:
            return "the workers share the model's calls"
        if torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
            return "autocast is on, or oneDNN is off"
        if not can_replace() or self._calls.is_compiled(module):
            return "the model is observed, checkpointed or compiled"
        return barriers.obstacle()

    def settle(self) -> None:
        recorder: Recorder | None = self._recorder
        if recorder is not None and recorder.recording is not None:
            recorder.recording.resolve()
        self.engine.settle()

    def fastest(self, operator: str, candidates: Candidates | None) -> Tensor | None:
        if candidates is None or operator not in self._passes:
            return None
        self._products += 1
        return self._calls.fastest(operator, candidates)

    def note(self, operator: str) -> None:
        self._has_fused = True
        self._job.report.count(operator, is_operator=operator not in _OTHER_USES)

    def failed(self, operator: str, error: Exception) -> None:
        record_failure(self._job, operator, f"{type(error).__name__}: {error}")

    def _timed(self, part: str, function: Any, *args: Any) -> Any:
        timed = self._job.hooks.timed
        return timed(part, function, *args) if timed else function(*args)


def _roughly(kind: tuple[int, ...]) -> tuple[int, ...]:
    """In `generate()`, the mask is longer in every call."""
    return *kind[:2], *map(magnitude, kind[2:])
