"""A whole-batch worker's main loop: join the process group, then run one call after another."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.gloo import GlooGroup
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.shm_transport import ShmHandles, ShmTransport
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.distributed.ddp.transfer import channel, context, parts, pickling, writeback
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.ddp.transfer.files import Files, add_advice
from nano_accel.distributed.ddp.transfer.messages import (
    Call,
    Done,
    Failure,
    Leaving,
    Results,
    Saved,
    Start,
    Work,
)
from nano_accel.distributed.ddp.transfer.periodic_writeback import Saver
from nano_accel.distributed.ddp.transfer.relay import Relay
from nano_accel.distributed.ddp.transfer.spans import Incoming
from nano_accel.distributed.launch import pool
from nano_accel.distributed.launch.member import STACK_SIGNAL
from nano_accel.distributed.launch.stopping import Stopper, waits_timed
from nano_accel.engine import discover, execute
from nano_accel.engine.job import Job
from nano_accel.engine.step_tracker import StepTracker
from nano_accel.errors import TransferError
from nano_accel.system import cpus, random_state, torch_private, usercode
from nano_accel.system.patching import collector_paused


def main(lifeline: socket.socket, calls: socket.socket, control: socket.socket) -> None:
    channel.own(lifeline)
    pool.forbid()
    multiprocessing.current_process().daemon = False  # or loaders could not start processes
    with contextlib.suppress(EOFError, ConnectionError):
        _join(Channel(calls), Channel(control)).serve()
    atexit._run_exitfuncs()
    os._exit(0)  # taking torch apart would keep the caller waiting


def _join(calls: Channel, control: Channel) -> Worker:
    start: Start = calls.receive()
    log, ledger, *shm = calls.receive_descriptors()
    os.dup2(log, 2)
    faulthandler.enable(log, all_threads=False)
    faulthandler.register(STACK_SIGNAL, log, all_threads=False)
    cpus.pin(start.cores)
    halves = shm[: len(shm) // 2], shm[len(shm) // 2 :]
    transport, spare = (
        ShmTransport(ShmHandles.from_descriptors(h), start.rank, start.spin) for h in halves
    )
    group = _gloo_group(transport, start.backend) if start.backend else SharedMemoryGroup(transport)
    return Worker(calls, control, group, ledger, spare)


class _SavingTracker(StepTracker):
    def __init__(self, saver: Saver, leaving: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._saver, self._leaving = saver, leaving

    def between_steps(self) -> None:
        self._saver.consider(self.step)

    def leaving(self, error: BaseException | None) -> None:
        self._leaving(error)


class Worker:
    def __init__(
        self,
        calls: Channel,
        control: Channel,
        group: Group,
        ledger: int,
        spare: ShmTransport | None = None,
    ) -> None:
        self._calls, self._group, self._spare = calls, group, spare
        self._stopper = Stopper(control, group.transport)
        self._files = Files(group.transport, ledger)
        self._relay = Relay(calls, group.rank)
        self._modules_seen = set(sys.modules)

    def serve(self) -> None:
        reply: str | Done = self._group.name
        modules = 0
        while True:
            if len(sys.modules) > modules:
                # Visiting new modules is slow. Do it once, as part of the call that imported them.
                modules = len(sys.modules)
                gc.collect()
                gc.freeze()
            self._calls.send(reply)
            gc.collect()  # while the caller writes back
            call = self._calls.receive()
            with self._files.installed():
                reply = self._serve_one(call)

    def _serve_one(self, call: Call) -> Done:
        with contextlib.ExitStack() as stack:
            sent, returned, *streams = self._calls.receive_descriptors()
            arenas = [stack.enter_context(contextlib.closing(Arena(d))) for d in (sent, returned)]
            for descriptor in streams:
                stack.callback(os.close, descriptor)
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = types.ModuleType("__main__")
            unpickler = pickling.Unpickler(call.pickled, Incoming(arenas[0], call.spans))
            stack.callback(unpickler.overlay.undo)
            written: set[str] = set()
            self._group.reset()
            with self._stopper.during(call.number):
                ending = self._run(call, unpickler, arenas[1], streams, written, stack)
            interrupts, modules = self._group.transport.interrupts_raised, self._new_user_modules()
            return Done(*ending, interrupts, written, modules, self._stopper.has_cut_an_import)

    def _run(
        self,
        call: Call,
        unpickler: pickling.Unpickler,
        arena: Arena,
        streams: list[int],
        written: set[str],
        afterwards: contextlib.ExitStack,
    ) -> tuple[Failure | None, Results | None, int]:
        numbers = functools.cache(unpickler.numbers)
        try:
            call.import_context.enter()
            with collector_paused():
                work: Work = unpickler.load()
                copied = unpickler.load()
                changes = (
                    writeback.ChangeTracker(unpickler, copied) if self._group.rank == 0 else None
                )
        except BaseException as error:
            self._group.transport.leave()
            return _transfer_failure("A worker could not rebuild the call", error), None, 0
        job = Job(work.config, work.objects, work.notes, self._group)
        for loader in job.loaders:
            # Left to the cycle collector, each of its persistent processes takes 5 s to end.
            afterwards.callback(setattr, loader, torch_private.LOADER_ITERATOR, None)
        function = functools.partial(Stopper.stoppable, work.function)
        if torch.get_num_threads() != call.threads:
            torch.set_num_threads(call.threads)
        value: Any = None
        failure = None

        def read(target: Arena) -> Results | None:
            if changes is None:
                parts.pack(job.parts or {}, job.rank, target)
                return None
            roots = discover.roots(work.function, work.args, work.kwargs)
            with collector_paused():
                return changes.results(job, value, roots, target)

        def leaving(error: BaseException | None) -> None:
            nonlocal failure
            self._stopper.dismiss()
            job.parts = None if self._spare is None else {}
            failure = None if error is None else _failure(error, numbers())
            self._calls.send(Leaving(failure, bool(job.scattered)))

        saver = Saver(self._group, job.scattered, self._spare, self._calls, read, call.period)
        tracker = _SavingTracker(saver, leaving)
        with (
            context.applied(work.settings),
            self._files.watching(written, alike=False),
            self._relay.live(work.output, streams, numbers),
            waits_timed(self._group.transport, self._calls, work.config.timeout),
        ):
            try:
                random_state.put(work.generators)
                value = execute.run(job, function, work.args, work.kwargs, tracker)
            except BaseException as error:
                failure = failure or _failure(error, numbers())
            self._group.transport.leave()
        if job.scattered or not (changes or job.parts):
            return failure, None, tracker.step
        try:
            if changes is not None:
                return failure, read(arena), tracker.step
            with contextlib.closing(Arena()) as own:
                self._calls.send_with(Saved(None, tracker.step, read(own)), [own.descriptor])
            return failure, None, tracker.step
        except Exception as error:
            unsent = _transfer_failure("The results could not be sent back", error)
            return failure or unsent, None, tracker.step

    def _new_user_modules(self) -> dict[str, str]:
        found = {}
        for name in sys.modules.keys() - self._modules_seen:
            self._modules_seen.add(name)
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str) and os.path.isabs(path) and usercode.is_user_file(path):
                found[name] = path
        return found


def _gloo_group(transport: ShmTransport, backend: str) -> Group:
    """The rendezvous is a `FileStore` on an anonymous file, where /proc allows that."""
    transport.barrier(b"")
    with contextlib.ExitStack() as stack:
        own = f"/proc/{os.getpid()}/fd/{memfd.create()}"
        if transport.rank == 0 and not os.path.exists(own):
            own = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "gloo")
        group = GlooGroup(transport, os.fsdecode(transport.barrier(os.fsencode(own))[0]), backend)
        transport.barrier(b"")
    return group


def _failure(error: BaseException, numbers: dict[int, int]) -> Failure:
    summary = traceback.format_exception_only(error)[0].strip()
    text = "".join(traceback.format_exception(error))
    add_advice(error)
    try:
        pickled = pickling.dumps(error, numbers)
    except Exception:
        # Something in it can't be sent, so it goes as its type and its text.
        try:
            pickled = pickling.dumps(type(error).__new__(type(error), str(error)), numbers)
        except Exception:
            pickled = b""
    return Failure(pickled, summary, text, isinstance(error, Cancelled))


def _transfer_failure(what: str, cause: BaseException) -> Failure:
    error = TransferError(f"{what}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return _failure(error, {})
