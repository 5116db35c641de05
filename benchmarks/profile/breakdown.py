"""Divides one call's time among operators, our kernels and Python.

PyTorch's profiler times the operators. Tracing Python too would slow it severalfold, so the time
between operators is divided by sampling the stack. Only the calling thread is watched.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, partialmethod
from types import FrameType
from typing import Any, NamedTuple

from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity, profile

from benchmarks.profile import kinds
from nano_accel.capture import loop
from nano_accel.runtime.tape import Kernels
from nano_accel.system import native_library, torch_private
from nano_accel.system.patching import patched

_CALL, _SAMPLE = "profile::call", "profile::sample "
_MEAN_DELAY_NS = 500_000


class Span(NamedTuple):
    """In ns, on the profiler's clock."""

    start: int
    end: int
    name: str


class Sample(NamedTuple):
    part: str
    late_ns: int  # since it fell due


@dataclasses.dataclass
class Breakdown:
    parts: dict[str, float]  # seconds, which add up to the call's
    operators: dict[str, tuple[float, int]]  # each one's self time in seconds, and its calls


def measure(call: Callable[[], object]) -> Breakdown:
    native_call, bound = native_library.call, native_library.bound
    with patched(
        native_library, "bound", lambda name, *args: partial(_named, name, bound(name, *args))
    ):
        if loop.forget():  # plans hold their kernels, so they are learned anew with named ones
            call()

        def named_call(name: str, *args: Any) -> Any:
            own = partial(native_call, name, *args)
            return own() if name == "run_calls" else _named(name, own)

        with (
            patched(native_library, "call", named_call),
            patched(Kernels, "launch", partialmethod(_one_by_one, Kernels.launch)),
        ):
            return _profiled(call)


def _one_by_one(kernels: Kernels, launch: Any, memory: Any, first: int, end: int) -> int:
    """A tape's kernels, each under its name. That adds a little to their times."""
    for place in range(first, end):
        if _named(kernels.names[place], launch, kernels, memory, place, place + 1) == place:
            return place
    return end


def _named(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    # `record_function` is an operator itself, which we would intercept.
    with _RecordFunctionFast(kinds.NATIVE + name):
        return kernel(*arguments)


def _profiled(call: Callable[[], object]) -> Breakdown:
    with (
        # A user's profile gets PyTorch's operators in places. This one must see what is timed.
        patched(torch_private, "is_profiled", lambda: False),
        profile(activities=[ProfilerActivity.CPU]) as profiler,
        _RecordFunctionFast(_CALL),
        _sampling() as samples,
    ):
        call()
    assert profiler.profiler is not None
    events = profiler.profiler.kineto_results.events()
    thread = next(each.start_thread_id() for each in events if each.name() == _CALL)
    spans = [
        Span(each.start_ns(), each.end_ns(), each.name())
        for each in events
        if each.start_thread_id() == thread
    ]
    return divide(spans, samples)


@contextlib.contextmanager
def _sampling() -> Iterator[dict[str, Sample]]:
    """Gives each sample by the name of its span.

    The delays are exponential, so that they keep step with nothing that the program does.
    """
    samples: dict[str, Sample] = {}
    draw, is_on, due = random.Random(0).expovariate, True, time.perf_counter_ns()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal due
        name, late = f"{_SAMPLE}{len(samples)}", time.perf_counter_ns() - due
        with _RecordFunctionFast(name):
            samples[name] = Sample(kinds.of_frame(frame), late)
        if is_on:
            delay = 1000 + int(draw(1 / _MEAN_DELAY_NS))  # 0 would stop the timer
            due = time.perf_counter_ns() + delay
            signal.setitimer(signal.ITIMER_REAL, delay / 1e9)

    before = signal.signal(signal.SIGALRM, sample)
    try:
        sample(signal.SIGALRM, None)
        yield samples
    finally:
        is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def divide(spans: Sequence[Span], samples: Mapping[str, Sample]) -> Breakdown:
    """`spans` nest, and one of them holds all the others."""
    part_of = functools.cache(kinds.of_operator)
    self_ns: collections.Counter[str] = collections.Counter()
    python: list[Span] = []
    for piece in _innermost(spans):
        if part_of(piece.name):
            self_ns[piece.name] += piece.end - piece.start
        elif piece.name not in samples:
            python.append(piece)
    parts = dict.fromkeys(kinds.PARTS, 0.0)
    marks = {span.start: samples[span.name] for span in spans if span.name in samples}
    for part, ns in _divide_python(python, marks).items():
        parts[part] += ns / 1e9
    for name, ns in self_ns.items():
        parts[str(part_of(name))] += ns / 1e9
    calls = collections.Counter(span.name for span in spans)
    return Breakdown(parts, {name: (ns / 1e9, calls[name]) for name, ns in self_ns.most_common()})


def _innermost(spans: Iterable[Span]) -> Iterator[Span]:
    """Cuts the time into pieces, each with the name of the innermost span that holds it."""
    stack: list[Span] = []
    now = 0
    for span in [*sorted(spans, key=lambda span: (span.start, -span.end)), None]:
        while stack and (span is None or stack[-1].end <= span.start):
            _, end, name = stack.pop()
            yield Span(now, max(now, end), name)
            now = max(now, end)
        if span:
            if stack:
                yield Span(now, span.start, stack[-1].name)
            stack.append(span)
            now = span.start


def _divide_python(pieces: Sequence[Span], samples: Mapping[int, Sample]) -> dict[str, float]:
    """`samples` are by their moment. One that fell due between operators stands for a mean delay.

    Python handles a signal only between its own instructions. So the time between operators for
    which a sample was late, as in autograd's engine, is known to be that sample's too.
    """
    starts = [piece.start for piece in pieces]
    sums = [0, *itertools.accumulate(piece.end - piece.start for piece in pieces)]

    def ns_until(moment: int) -> int:
        count = bisect.bisect_right(starts, moment)
        return sums[count] - (max(pieces[count - 1].end - moment, 0) if count else 0)

    weights: collections.Counter[str] = collections.Counter()
    for moment, sample in samples.items():
        due = moment - sample.late_ns
        is_in_python = ns_until(due + 1) > ns_until(due)
        weights[sample.part] += is_in_python * _MEAN_DELAY_NS + ns_until(moment) - ns_until(due)
    if not weights.total():  # the call was too short for a sample
        return {kinds.THEIR_PYTHON: sums[-1]}
    return {part: sums[-1] * weight / weights.total() for part, weight in weights.items()}
