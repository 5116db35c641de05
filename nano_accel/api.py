"""`accelerate`, `setup` and `NanoTrainer`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

import torch

from nano_accel.config.flags import Config, Flags, parse
from nano_accel.distributed import launch
from nano_accel.engine import advice, discover, execute, process_count
from nano_accel.engine.job import Job, earlier_notes
from nano_accel.errors import ConfigError
from nano_accel.passes import registry
from nano_accel.report import Report
from nano_accel.system import cpus, interrupts, native_library, usercode

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_decorated: weakref.WeakKeyDictionary[Any, Flags] = weakref.WeakKeyDictionary()
# `num_processes="auto"` changes the process's threads while it measures.
_measuring = threading.Lock()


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
def accelerate(**flags: Unpack[Flags]) -> Acceleration: ...


def accelerate(function: Any = None, /, **flags: Unpack[Flags]) -> Any:
    """Makes a training function, or a block, faster, and leaves its result as it was.

    >>> @accelerate(num_processes=4, precision="bf16")
    ... def train(model, optimizer, loader): ...

    >>> with accelerate() as report:
    ...     trainer.train()

    docs/flags.md explains each flag.
    """
    acceleration = Acceleration(flags)
    return acceleration if function is None else acceleration(function)


class Acceleration:
    """Decorates a function, or accelerates a `with` block and gives its report."""

    def __init__(self, flags: Flags) -> None:
        self._flags, self._settings = flags, _checked(flags)
        # The open blocks of each thread.
        self._blocks: dict[int, list[contextlib.ExitStack]] = {}

    def __call__(self, function: Callable[P, R], /) -> Accelerated[P, R]:
        decorated = _decorate(self._settings, function)
        _decorated[decorated] = self._flags
        return decorated

    def __enter__(self) -> Report:
        report, block = Report(), contextlib.ExitStack()
        try:
            interrupts.held(block.enter_context, _block(self._settings, report))
            self._blocks.setdefault(threading.get_ident(), []).append(block)
            return report
        except BaseException:  # also a Ctrl-C that has waited
            interrupts.held(block.__exit__, *sys.exc_info())
            raise

    def __exit__(self, *error: Any) -> None:
        interrupts.held(self._blocks[threading.get_ident()].pop().__exit__, *error)


def setup(model: Any, optimizer: Any = None, *loaders: Any) -> Any:
    """Takes in objects now, and not at their first use. It gives the same ones back.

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
    if running := execute.here():
        running.add_objects(discover.objects(("setup", each) for each in objects))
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
    return running.job.notes_on(owner) if running else earlier_notes.setdefault(owner, {})


def undecorated(function: Callable[..., Any]) -> tuple[Callable[..., Any], Flags]:
    """The plain function or method, and the flags that it was decorated with."""
    _check_function(function)
    if isinstance(function, types.MethodType):
        plain, flags = undecorated(function.__func__)
        return types.MethodType(plain, function.__self__), flags
    if isinstance(function, types.FunctionType) and function in _decorated:
        return vars(function)["__wrapped__"], _decorated[function]
    return function, {}


def _checked(flags: Flags) -> Config:
    return registry.checked(parse(flags))


def _accelerated_method(method: Callable[..., Any]) -> Callable[..., Any]:
    _check_function(method)
    said: set[str] = set()

    @functools.wraps(method)
    def train(self: NanoTrainer, /, *args: Any, **kwargs: Any) -> Any:
        report = Report()
        try:
            return _call(self._settings, method, (self, *args), kwargs, report, said)
        finally:
            self.report = report

    return train


def _decorate(settings: Config, function: Callable[..., Any]) -> Any:
    _check_function(function)
    said: set[str] = set()

    @functools.wraps(function)
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        report = Report()
        try:
            return _call(settings, function, args, kwargs, report, said)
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
    settings: Config,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    report: Report,
    said: set[str],
) -> Any:
    """`said` has the warnings that this function gives once, and not in each call."""
    roots = discover.roots(function, args, kwargs)
    if outer := _outer_call(report):
        outer.add_objects(discover.objects(roots))
        return function(*args, **kwargs)
    job = _job(settings, discover.objects(roots), report)
    if elsewhere := discover.other_device(job, roots):
        report.mode = f"plain: {elsewhere}, not on the CPU"
        job.warn(f"This call runs without its flags, because {elsewhere}.\nMove it to the CPU.")
        return function(*args, **kwargs)
    _check_job(job, function)
    with _reported(job, said):
        if job.config.counted_by == "measuring" and job.config.num_processes == 1:
            with _measuring:
                count, how = interrupts.held(process_count.measured, job)
            job.config = dataclasses.replace(job.config, num_processes=count)
            job.counted = f"{count}; {how}"
        if launch.repeats_function(job):
            return launch.run(job, function, args, kwargs)
        return interrupts.held(_call_here, job, function, args, kwargs)


@contextlib.contextmanager
def _block(settings: Config, report: Report) -> Iterator[None]:
    if _outer_call(report):
        yield
        return
    job = _job(settings, [], report)
    if job.config.whole_batches:
        raise ConfigError(
            "Whole-batch mode (auto_lr=True or split_batches=False) runs a function in every "
            "worker, and a block or a script can't be run again.\nPut the loop in a function "
            "under @accelerate, or leave these flags out."
        )
    with _reported(job, set()):
        if launch.repeats_function(job):
            with launch.as_rank(job), execute.on_every_rank(job, is_block=True):
                yield
        else:
            with _cores(job), launch.team(job), execute.in_force(job):
                yield


def _outer_call(report: Report) -> execute.Running | None:
    """A thread that only follows another's call makes its own calls with their own flags."""
    running = execute.here()
    if running is None or running.job.hooks.follows:
        return None
    report.mode = "part of the accelerated call around it, with that call's flags"
    return running


def _job(settings: Config, objects: list[Any], report: Report) -> Job:
    if execute.current() and not execute.here():  # another thread of a worker
        settings = dataclasses.replace(settings, num_processes=1, counted_by="user")
    job = Job(launch.settled(settings), objects)
    job.notes.update(
        {o: earlier_notes[o] for o in (*job.modules, *job.optimizers) if o in earlier_notes}
    )
    job.report = report
    launch.fit_to_the_system(job)
    return job


@contextlib.contextmanager
def _reported(job: Job, said: set[str]) -> Iterator[None]:
    started, report = time.perf_counter(), job.report
    native_library.warn_once_if_missing(job.warn)
    try:
        yield
    finally:
        earlier_notes.update(job.notes)
        if job.counted is not None:
            report.tuned = {"num_processes": job.counted, **report.tuned}
        report.steps = report.steps or job.backward_passes
        report.seconds, report.advice = time.perf_counter() - started, advice.for_job(job)
    if (reason := advice.why_nothing_gained(job)) and reason not in said:
        said.add(reason)
        job.warn(f"Nothing in this call could be accelerated: {reason}")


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
    with _cores(job), launch.team(job):
        return execute.run(job, function, args, kwargs)


@contextlib.contextmanager
def _cores(job: Job) -> Iterator[None]:
    """The caller keeps its cores and threads, unless the user or a CPU quota says otherwise."""
    chosen = job.config.cpu_for_each_process
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if chosen is None or job.config.distributed_backend == "ray":
            cores, wanted = cpus.allowed(), min(threads, cpus.quota() or threads)
        else:
            cores = [
                *dict.fromkeys(core for own in cpus.assign(len(chosen), chosen) for core in own)
            ]
            wanted = len(cores)
            stack.enter_context(cpus.pinned(cores))
        job.report.cores, job.report.pinned = [cores], chosen is not None and cpus.CAN_PIN
        if wanted != threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(wanted)
        yield
