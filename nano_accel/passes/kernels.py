"""Runs each operator inside a model call in the fastest implementation on this machine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.autotune import timer, with_mode
from nano_accel.engine.job import Job, record_failure
from nano_accel.hooks.calls import Args, Kwargs, Proceed, by_parts, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.ops import arithmetic
from nano_accel.ops.candidates import Candidates, Implementation, Operator
from nano_accel.passes import blas
from nano_accel.passes.interface import Automatic
from nano_accel.passes.no_op_cache import NoOpCache
from nano_accel.system import native_library, pytree

# "auto" gives up float32's digits only for this gain, and "int16" keeps them only for as much.
_LEAST_GAIN = 1.05
# oneDNN compiles a kernel for each new shape, has no epilogue, and is far slower on some
# shapes than on their neighbours. Timing one layer shows none of that.
_LEAD_OF_OURS = 1.1


class Kernel(Automatic):
    """The pass of one operator."""

    def __init__(self, operator: Operator) -> None:
        self.name, self._operator = operator.name, operator

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision in (torch.float64, torch.float16):
            return "it is for float32 and bf16"
        return None if self._operator.does_without_ours else native_library.why_missing()

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str | None]:
        calls, operator = job.hooks.calls, self._operator
        if not calls.kernels:
            dispatcher = _Dispatcher(job)
            calls.models.add(Order.KERNELS, dispatcher.call)
            calls.fastest = dispatcher.fastest
        calls.kernels[operator.function] = operator
        reason = "no model ran one that is faster in another kernel"
        with job.reporting_use(self.name, lambda: job.why_no_kernels() or reason):
            yield operator.does if native_library.loaded() else operator.does_without_ours


class _Dispatcher:
    def __init__(self, job: Job) -> None:
        self._job, self._calls, self._tuner = job, job.hooks.calls, job.tuner
        self._no_ops = NoOpCache(self._calls)
        self._casts = job.config.precision is torch.bfloat16

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        kind = self._no_ops.kind(module, args, kwargs)
        # The layout pass counts on our norms.
        if kind is None and Order.CHANNELS_LAST not in self._calls.functions:
            return proceed(module, args, kwargs)
        if not torch.backends.mkldnn.enabled:
            self._calls.worked = True  # the next call may be free to
            return proceed(module, args, kwargs)
        with self._calls.functions.adding(Order.KERNELS, self._function):
            output = proceed(module, args, kwargs)
        self._no_ops.ended(module, kind)
        return output

    def _function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in self._calls.kernels:
            return self._fastest(proceed, function, args, kwargs)
        if function is F.multi_head_attention_forward:
            return by_parts(functools.partial(self._function, proceed), function, args, kwargs)
        return proceed(function, args, kwargs)

    def _fastest(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            output = self._ours(function, args, kwargs)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        else:
            return proceed(function, args, kwargs) if output is None else output
        # If the arguments are at fault, this raises PyTorch's own error. Otherwise we are.
        output = proceed(function, args, kwargs)
        record_failure(self._job, function.__name__, failure)
        return output

    def _ours(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """None if PyTorch is to compute it."""
        if not can_replace():
            self._no_ops.worked = True  # the next call may be free to
            return None
        operator = self._calls.kernels[function]
        candidates = operator.candidates(*args, **kwargs)
        if candidates is None:
            return None
        generator = torch.get_rng_state()
        try:
            way = self.fastest(operator.name, candidates)
            return way and way(*candidates.operands)
        except Exception:
            torch.set_rng_state(generator)
            raise

    def fastest(self, name: str, candidates: Candidates) -> Implementation | None:
        chosen = self._choose(candidates)
        if candidates.then and native_library.loaded():
            candidates = candidates.then(candidates, chosen)
            chosen = self._choose(candidates)
        if refine := self._calls.refinements.get(name):
            self._no_ops.worked = True  # a later call may be sparse enough
            if more := refine(candidates, chosen):
                candidates, chosen = more, self._choose(more)
        if chosen == "PyTorch":
            return None
        counted = name if candidates.is_counted else None
        way = candidates.implementations[chosen]
        return functools.partial(self._run, way, counted, candidates.lowers and not self._casts)

    def _run(
        self, way: Implementation, name: str | None, lowers: bool, *operands: Any, **options: Any
    ) -> Any:
        self._no_ops.worked = True
        if lowers and torch.is_autocast_enabled("cpu") and not arithmetic.is_lowered():
            # The user's own autocast keeps copies, so the originals may change before backward.
            operands = pytree.map_tensors(Tensor.bfloat16, operands)
        if name is not None:
            self._job.report.count(name, is_operator=True)
        return way(*operands, **options)

    def _choose(self, candidates: Candidates) -> str:
        names = [
            name
            for name in candidates.implementations
            if name not in candidates.native or native_library.loaded()
        ]
        if "tuning" in self._job.config.disable and _ours_are_likely_fastest(candidates):
            names.sort(key=lambda name: name not in candidates.native)
        fastest = functools.partial(timer.fastest, margin=_LEAD_OF_OURS, favoured=candidates.native)
        if not arithmetic.allowed():
            return self._measured(candidates, candidates.key, names, fastest)
        # The choice in float32 comes first, so that it is the same as without `precision`.
        exact = [name for name in names if arithmetic.of(name) is None]
        best = [self._measured(candidates, candidates.key, exact, fastest)] if exact else []
        # Another call's thread may be computing our deferred tensors.
        allowed = arithmetic.allowed() if arithmetic.is_lowered() else self._job.hooks.arithmetics
        coarse = [name for name in names if arithmetic.of(name) in allowed]
        names = coarse + best if self._job.config.precision == "int16" else best + coarse
        fastest = functools.partial(timer.fastest, margin=_LEAST_GAIN)
        return self._measured(candidates, f"precision of {candidates.key}", names, fastest)

    def _measured(
        self, candidates: Candidates, key: str, names: list[str], fastest: Callable[[Any], str]
    ) -> str:
        if len(names) < 2:
            return names[0] if names else "PyTorch"

        def measure() -> str:
            timed = candidates.timed() if candidates.timed else candidates
            own = {n: timer.step_of(timed.implementations[n], timed.operands) for n in names}
            with blas.suspended() if candidates.gains_unseen else contextlib.nullcontext():
                return fastest(own)

        if "blas" in self._job.config.disable and not candidates.gains_unseen:
            key += ", without blas"
        return self._tuner.repeat(with_mode(key, candidates.operands), names, measure)


def _ours_are_likely_fastest(candidates: Candidates) -> bool:
    """They have been timed only on x86, and only oneDNN reaches AMX for bf16."""
    library, dtypes = (
        native_library.loaded(),
        {x.dtype for x in pytree.tensors(candidates.operands)},
    )
    is_bf16 = torch.bfloat16 in dtypes or torch.is_autocast_enabled("cpu")
    return library is not None and library.variant.startswith("avx") and not is_bf16
