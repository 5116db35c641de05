"""`accelerate`, `setup` and `NanoTrainer`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

import torch

from nano_accel.config.flags import Config, Flags, parse
from nano_accel.distributed import launch
from nano_accel.engine import discover, execute, process_count
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError, NanoAccelWarning
from nano_accel.passes import registry
from nano_accel.report import Report
from nano_accel.system import cpus, interrupts, native_library, usercode

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

# What passes keep about a module or an optimizer between calls, without touching the object.
_pass_state: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_in_process = threading.Lock()


class Accelerated(Protocol[P, R_co]):
    """The decorated function. `report` says what its last call did."""

    report: Report

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    @overload
    def __get__(self, instance: None, owner: Any, /) -> Accelerated[P, R_co]: ...

    @overload
    def __get__(
        self: Accelerated[Concatenate[Any, Q], R], instance: object, owner: Any, /
    ) -> Accelerated[Q, R]: ...


@overload
def accelerate(function: Callable[P, R], /, **flags: Unpack[Flags]) -> Accelerated[P, R]: ...


@overload
def accelerate(**flags: Unpack[Flags]) -> Callable[[Callable[P, R]], Accelerated[P, R]]: ...


def accelerate(function: Any = None, /, **flags: Unpack[Flags]) -> Any:
    """Makes a training function faster, and leaves its result as it was.

    >>> @accelerate(num_processes=4, precision="bf16")
    ... def train(model, optimizer, loader): ...

    docs/flags.md explains each flag.
    """
    settings = _checked(flags)
    if function is None:
        return functools.partial(_decorate, settings)
    return _decorate(settings, function)


def setup(model: Any, optimizer: Any = None, *loaders: Any) -> Any:
    """Takes in objects that an accelerated function makes itself, and gives the same ones back.

    >>> model, optimizer, loader = setup(model, optimizer, loader)
    >>> model, first, second = setup(model, [first, second])

    Outside an accelerated call it changes nothing.
    """
    optimizers = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
    objects = (model, *(each for each in optimizers if each is not None), *loaders)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"setup got a {type(model).__name__} where the model belongs.\n"
            "Call it as setup(model, optimizer, *loaders)."
        )
    running = execute.current()
    if running is not None and running.thread == threading.get_ident():
        running.add_objects(("setup", each) for each in objects)
    return objects if len(objects) > 1 else model


class NanoTrainer:
    """`accelerate` as a class: subclass it and write `train`.

    >>> class Trainer(NanoTrainer):
    ...     def train(self):
    ...         model, optimizer, loader = self.setup(model, optimizer, loader)
    >>> Trainer(num_processes=2).train()
    """

    _settings = Config()
    report = Report()
    setup = staticmethod(setup)

    def __init__(self, **flags: Unpack[Flags]) -> None:
        self._settings = _checked(flags)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "train" in vars(cls):
            cls.train = _accelerated_method(vars(cls)["train"])  # type: ignore[method-assign]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(f"{type(self).__name__} has no `train`.\nWrite one in a subclass.")


def notes_on(owner: Any) -> dict[Any, Any]:
    """What passes keep about a module or an optimizer, inside or outside a call."""
    running = execute.current()
    return running.job.notes_on(owner) if running else _pass_state.setdefault(owner, {})


def _checked(flags: Flags) -> Config:
    return registry.checked(parse(flags))


def _accelerated_method(method: Callable[..., Any]) -> Callable[..., Any]:
    _check_function(method)

    @functools.wraps(method)
    def train(self: NanoTrainer, /, *args: Any, **kwargs: Any) -> Any:
        report = Report()
        try:
            return _call(self._settings, method, (self, *args), kwargs, report)
        finally:
            self.report = report

    return train


def _decorate(settings: Config, function: Callable[..., Any]) -> Any:
    _check_function(function)

    @functools.wraps(function)
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        report = Report()
        try:
            return _call(settings, function, args, kwargs, report)
        finally:
            cast(Any, accelerated).report = report

    cast(Any, accelerated).report = Report()
    return accelerated


def _check_function(function: Any) -> None:
    if not callable(function) or isinstance(function, (type, torch.nn.Module)):
        raise ConfigError(
            f"accelerate takes the function that trains, not {function!r:.80}.\n"
            "Give flags by keyword: @accelerate(num_processes=2)."
        )
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_lazy(function) for is_lazy in lazy):
        raise ConfigError(
            f"{function.__name__} is a generator or a coroutine, so its body would run after the "
            "call has ended.\nAccelerate a plain function, such as one that trains one epoch."
        )


def _call(
    settings: Config, function: Callable[..., Any], args: Any, kwargs: Any, report: Report
) -> Any:
    started = time.perf_counter()
    roots = discover.roots(function, args, kwargs)
    running = execute.current()
    if running is not None and running.thread == threading.get_ident():
        report.mode = "part of the accelerated call around it, with that call's flags"
        running.add_objects(roots)
        return function(*args, **kwargs)
    job = Job(launch.settled(settings), report=report)
    discover.extend(job, roots)
    if elsewhere := discover.other_device(job, roots):
        report.mode = f"plain: {elsewhere}, not on the CPU"
        if settings.sparsity is not None or settings.precision or launch.is_needed(job.config):
            job.warn(f"This call runs without its flags, because {elsewhere}.\nMove it to the CPU.")
        return function(*args, **kwargs)
    _check_job(job, function)
    native_library.warn_once_if_missing(job.warn)
    job.notes = {o: _pass_state[o] for o in (*job.modules, *job.optimizers) if o in _pass_state}
    counted = None
    if (
        job.config.counted_by == "measuring"
        and running is None
        and not launch.is_needed(job.config)
    ):
        with _in_process:
            count, how = interrupts.held(process_count.measured, job)
        job.config, counted = (
            dataclasses.replace(job.config, num_processes=count),
            f"{count}; {how}",
        )
    try:
        if running is None and launch.is_needed(job.config):
            return launch.run(job, function, args, kwargs)
        return interrupts.held(_call_here, job, function, args, kwargs)
    finally:
        _pass_state.update(job.notes)
        if counted is not None:
            report.tuned = {"num_processes": counted, **report.tuned}
        report.seconds = time.perf_counter() - started


def _check_job(job: Job, function: Callable[..., Any]) -> None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    may_make_one = code is None or "setup" in usercode.names_in(code)[1]
    if job.config.whole_batches and not (job.loaders or may_make_one):
        raise ConfigError(
            "auto_lr=True and split_batches=False give each process its own batches, but no "
            "DataLoader was found to shard.\nPass the loader as an argument, give it to "
            "`setup`, or leave these flags out."
        )


def _call_here(job: Job, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Waiting could deadlock: the running call may itself be waiting for this thread.
    if execute.current() is not None or not _in_process.acquire(blocking=False):
        job.report.mode = "plain: another thread's accelerated call was running"
        warnings.warn(
            "Another thread is inside an accelerated call, so this one runs without its flags. "
            "Make the calls one after the other.",
            NanoAccelWarning,
            stacklevel=6,
        )
        return interrupts.released(function, *args, **kwargs)
    try:
        with _cores(job):
            return execute.run(job, function, args, kwargs)
    finally:
        _in_process.release()


@contextlib.contextmanager
def _cores(job: Job) -> Iterator[None]:
    """One process keeps its cores and threads, unless the user or a CPU quota says otherwise."""
    chosen = job.config.cpu_for_each_process
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if chosen is None:
            cores, wanted = cpus.allowed(), min(threads, cpus.quota() or threads)
        else:
            cores = list(cpus.assign(1, chosen)[0])
            wanted = len(cores)
            stack.enter_context(cpus.pinned(cores))
        job.report.cores, job.report.pinned = [cores], chosen is not None and cpus.CAN_PIN
        if wanted != threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(wanted)
        yield
