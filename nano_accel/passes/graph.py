"""Records each model call as a graph, which is rewritten and then run. The engine is in graph/."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nano_accel.autotune import cache, magnitude
from nano_accel.engine.job import Job, record_failure
from nano_accel.graph import barriers, deferred
from nano_accel.graph.engine import Engine
from nano_accel.graph.recorder import Recorder
from nano_accel.graph.rules.low_precision import AUTO, OUR_AUTOCAST
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.ops import frozen
from nano_accel.ops.candidates import Fastest
from nano_accel.passes import recomputation
from nano_accel.passes.graph_choices import Choices
from nano_accel.passes.image_dtype import ImageDtype
from nano_accel.passes.interface import Automatic
from nano_accel.passes.no_op_cache import NoOpCache
from nano_accel.system import native_library, usercode
from nano_accel.system.patching import Shared, collecting_seldom

# The graph does these too, but they are no operators.
_OTHER_USES = "channels_last", "skipped_rows"
# Only in training, where the model's own garbage is small beside what autograd keeps.
_SELDOM = Shared(collecting_seldom)


class Graph(Automatic):
    name = "graph"
    conflicts = "compile", "use_ipex"

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision in (torch.float64, torch.float16):
            return "it is for float32 and bf16"
        return native_library.why_missing()

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with barriers.Barriers() as patched, frozen.cache.held():
            host = _Host(job, patched)
            for patch in recomputation.PATCHES:
                patched.enter_context(patch.held())
            job.hooks.calls.models.add(Order.GRAPH, host.call)
            job.hooks.settle, job.hooks.update_barriers = host.settle, patched.update
            patched.enter_context(barriers.guarded(host.settle))
            with job.reporting_use(self.name, lambda: job.why_no_kernels() or host.reason):
                try:
                    yield "model calls are recorded, fused, and spared the rows that nothing reads"
                finally:
                    host.engine.lazy_outputs.close()


class _Host:
    def __init__(self, job: Job, patched: barriers.Barriers) -> None:
        self._job, self._calls, self._barriers = job, job.hooks.calls, patched
        self._passes = {*job.report.applied}
        if job.config.precision is torch.bfloat16:
            self._passes.add(OUR_AUTOCAST)
        elif job.config.precision == AUTO and {"precision", "tuning"} <= self._passes:
            self._passes.add(AUTO)
        self._images = ImageDtype(job.tuner, not self._passes.isdisjoint((AUTO, OUR_AUTOCAST)))
        self._no_ops = NoOpCache(self._calls)
        self._recorder: Recorder | None = None
        self.choices = Choices(job, self._passes)
        self.fastest: Fastest = self.choices.fastest
        self.engine = Engine(self, self._passes, self._timed)
        self._lazy = self.engine.lazy_outputs
        # What the running call has done, and the kinds of call in which that was not worth it.
        self._has_fused = False
        self._meagre: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )
        patched.enter_context(cache.kept_current(self.choices.known))
        self.reason = "no model call was large enough"

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        self._lazy.stop()
        try:
            deferred.resolve((*args, *kwargs.values()))  # they may be another thread's
            if (kind := self._kind_to_record(module, args, kwargs)) is not None:
                with _SELDOM.held() if torch.is_grad_enabled() else contextlib.nullcontext():
                    return self._recorded(kind, proceed, module, args, kwargs)
            self._lazy.settle()  # nothing would see them read
            return proceed(module, args, kwargs)
        finally:
            if self._lazy.waiting():
                self._watch()

    def _kind_to_record(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if (kind := self._no_ops.kind(module, args, kwargs)) is None:
            return None
        if _slight(kind) in self._job.notes_on(module):
            self.reason = "its operations are too small to gain"
            return None
        similar = self._meagre.get(module, {}).get(_roughly(kind), kind)
        # The recorded kind itself stays here, since the kernels' pass saw no work in it.
        if similar != kind and not torch.is_grad_enabled():
            return None
        if self.engine.model(module).statistics.has_second_derivative:
            self.reason = "it has a second derivative"
            return None
        if reason := self._obstacle(module):
            self.reason, self._calls.worked = reason, True  # the next call may be free to
            return None
        return kind

    def _recorded(
        self, kind: Any, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        self._barriers.update()
        hooks, model = self._job.hooks, self.engine.model(module)
        signatures = self.engine.signatures(self._images.passes(module))
        self._recorder = recorder = model.start(signatures)
        if not self._calls.refinements:  # they may change before a checkpointed function's next run
            hooks.recomputation = recomputation.Recomputation(
                hooks, model, signatures, self._nested
            )
        is_training, self.choices.products, self._has_fused = torch.is_grad_enabled(), 0, False
        is_last, functions = False, self._calls.functions
        watching = functions.adding(Order.LAZY_OUTPUTS, self._lazy.function)
        try:
            with (
                functions.adding(Order.GRAPH, recorder.function),
                watching if self._lazy.waiting() else contextlib.nullcontext(),
            ):
                output = proceed(module, args, kwargs)
            is_last = not self._calls.is_in_backward  # a mode would not outlast the backward pass
        finally:
            self._recorder = hooks.recomputation = None
            if recorder.recording is not None and recorder.recording.is_open:
                recorder.recording.resolve(is_last)
        self._no_ops.worked = recorder.has_deferred
        self._no_ops.ended(module, kind)
        if recorder.is_slight:  # in the notes, so that a run that is resumed has the same bits
            self._job.notes_on(module)[_slight(kind)] = 1
        if not (is_training or self._has_fused or self.choices.products > 1):
            self._meagre.setdefault(module, {})[_roughly(kind)] = kind
        if recorder.has_deferred:
            self._job.report.count(Graph.name)
        return output

    @contextlib.contextmanager
    def _nested(self, recorder: Recorder) -> Iterator[None]:
        outer = self._recorder
        try:
            self._recorder = recorder
            if outer is not None:
                outer.inner = recorder
            with _SELDOM.held():
                yield
        finally:
            try:
                recorder.settle()
            finally:
                self._recorder = outer
                if outer is not None:
                    outer.inner = None
                    outer.count_in(recorder)

    def _watch(self) -> None:
        """Until the lazy outputs are read or dropped, every model call and step must come here."""
        self._calls.forget_idle()
        if Order.GRAPH not in self._job.hooks.steps:
            self._job.hooks.steps.add(Order.GRAPH, self._lazy.step)
        self._lazy.start()

    def _obstacle(self, module: nn.Module) -> str | None:
        if self._calls.functions:
            return "the workers share the model's calls"
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.float16:
            return "float16 autocast is on"
        if not torch.backends.mkldnn.enabled:
            return "oneDNN is off"
        if not can_replace() or self._calls.is_compiled(module):
            return "the model is observed or compiled, or is called inside `checkpoint`"
        return barriers.obstacle()

    def settle(self) -> None:
        if recorder := self._recorder:
            recorder.settle()
        self._lazy.settle()

    def note(self, operator: str) -> None:
        self._has_fused = True
        self._job.report.count(operator, is_operator=operator not in _OTHER_USES)

    def was_cut(self) -> None:
        if self._recorder is not None:
            cuts, line = self._job.report.cuts, usercode.calling_line()
            cuts[line] = cuts.get(line, 0) + 1

    def failed(self, operator: str, error: Exception) -> None:
        record_failure(self._job, operator, f"{type(error).__name__}: {error}")

    def _timed(self, part: str, function: Any, *args: Any) -> Any:
        timed = self._job.hooks.timed
        return timed(part, function, *args) if timed else function(*args)


def _slight(kind: tuple[int, ...]) -> str:
    return f"small operations on {_roughly(kind)}"


def _roughly(kind: tuple[int, ...]) -> tuple[int, ...]:
    """In `generate()`, the mask is longer in every call."""
    return *kind[:2], *map(magnitude, kind[2:])
