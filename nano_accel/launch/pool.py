"""Starts workers, keeps them warm between calls, and ends them."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NamedTuple

from nano_accel import cpus
from nano_accel.comm import memory
from nano_accel.comm.board import Wiring
from nano_accel.comm.gloo import LOOPBACK
from nano_accel.config import Config
from nano_accel.errors import ConfigError, WorkerError
from nano_accel.launch import channel, processes
from nano_accel.launch.channel import Channel
from nano_accel.launch.messages import Start

# A process reads these once, when it starts or loads a library.
_READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_TUNABLES", "TORCH_", "ATEN_", "GLOO_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "HF_", "TRANSFORMERS_"),
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OTHER_PINNING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_EXIT_SECONDS = 1.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Makes a worker write its stack into its log. Hardly any program has a use for this one.
STACK_SIGNAL = signal.SIGVTALRM
_in_worker = False


def forbid() -> None:
    """A worker that started workers of its own would never stop doing so."""
    global _in_worker
    _in_worker = True


def check_allowed() -> None:
    if _in_worker:
        raise ConfigError(
            "A module makes an accelerated call while it is imported, and each worker imports it "
            'again.\nMove the call into the main script, or under `if __name__ == "__main__":`.'
        )


class Kind(NamedTuple):
    """Calls of the same kind can use the same workers."""

    cores: tuple[tuple[int, ...], ...]
    starter: str
    # None for shared memory.
    backend: str | None

    @classmethod
    def of(cls, config: Config) -> Kind:
        cores = tuple(cpus.assign(config.num_processes, config.cpu_for_each_process))
        return cls(cores, config.distributed_backend, config.process_group_backend)

    def start(self) -> Pool:
        return Pool(self)

    def environment(self, rank: int) -> dict[str, str]:
        chosen = {name: v for name, v in os.environ.items() if name not in _OTHER_PINNING}
        chosen.update(dict.fromkeys(_THREAD_COUNTS, str(len(self.cores[rank]))))
        if not chosen.get("PYTHONHASHSEED", "").isdigit():
            chosen["PYTHONHASHSEED"] = "0"  # sets of strings must have one order in all workers
        return {**chosen, **LOOPBACK} if self.backend else chosen


class Member:
    """The caller's hold on one worker."""

    def __init__(self, kind: Kind, rank: int) -> None:
        self.rank = rank
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.log = memory.create()
            ours.callback(os.close, self.log)
            pairs = [socket.socketpair() for _ in range(3)]
            own = [ours.enter_context(channel.own(pair[0])) for pair in pairs]
            ends = [theirs.enter_context(channel.own(pair[1])) for pair in pairs]
            self.calls, self.control = Channel(own[1]), Channel(own[2])
            self.process = processes.STARTERS[kind.starter](ends, kind.environment(rank), self.log)
            self.descriptors = ours.pop_all()
        self._killed = False

    def tell(self, message: Any, descriptors: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # reading its answer will show that it is dead
            self.calls.send_with(message, descriptors)

    def hang_up(self) -> None:
        """Frees this process from a send or a receive. A signal handler may call it."""
        with contextlib.suppress(OSError):
            self.calls.end.shutdown(socket.SHUT_RDWR)

    def stack(self) -> str:
        """Where the worker is. It answers even while native code holds the GIL."""
        start = size = os.fstat(self.log).st_size
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, STACK_SIGNAL)
        for _ in range(25):
            time.sleep(0.02)
            before, size = size, os.fstat(self.log).st_size
            if start < size == before:
                break
        text = os.pread(self.log, size - start, start).decode(errors="replace")
        os.ftruncate(self.log, start)
        os.lseek(self.log, start, os.SEEK_SET)
        lines = [line for line in text.splitlines()[1:] if _PACKAGE not in line]
        if not text:
            return f"Worker {self.rank} does not answer: it is stopped, or stuck in the kernel."
        return "\n".join([f"Worker {self.rank}, most recent call first:", *lines])

    def kill(self) -> None:
        """Ends the worker and its loader processes."""
        if not self._killed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            if self.process.status() is None:  # it may not have its own group yet
                os.kill(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._killed = True

    def obituary(self) -> str:
        """How a worker whose channel has closed came to its end."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.process.status() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        self.kill()
        status = self.process.status() or 0
        names = {each.value: each.name for each in signal.Signals}
        how = f"was killed by {names.get(-status, f'signal {-status}')}"
        if status >= 0:
            how = f"exited with status {status}"
        elif status == -signal.SIGKILL:
            how += ", which is also how the system ends a process when memory runs out"
        log = os.pread(self.log, 1 << 20, 0).decode(errors="replace").strip()[-4000:]
        return f"Worker {self.rank} {how}." + (f" Its last words:\n{log}" if log else "")


class Pool:
    def __init__(self, kind: Kind) -> None:
        self.kind, self.calls_made = kind, 0
        self.members: list[Member] = []
        self.exchange: str | None = None
        self.usable, self.pinned, self.cores = True, cpus.CAN_PIN, kind.cores
        self._environment = _start_environment()
        self._modules: dict[str, tuple[str, Any]] = {}
        self._descriptors = contextlib.ExitStack()
        try:
            self._start()
        except BaseException:
            self.close(gently=False)
            raise

    def _start(self) -> None:
        cores = self.kind.cores
        # The second board is for the forked copies that make a periodic write-back.
        self._wiring, spare = Wiring.create(len(cores)), Wiring.create(len(cores))
        self._ledger = memory.create()
        shared = [self._ledger, *self._wiring.descriptors(), *spare.descriptors()]
        for descriptor in shared:
            self._descriptors.callback(os.close, descriptor)
        every = [core for own in cores for core in own]
        spin = len(set(every)) == len(every) <= (cpus.quota() or len(every))
        for rank in range(len(cores)):
            self.members.append(Member(self.kind, rank))
            self._descriptors.push(self.members[-1].descriptors)
        for member in self.members:
            start = Start(member.rank, cores[member.rank], spin, self.kind.backend)
            member.tell(start, [member.log, *shared])

    def wait_until_ready(self) -> None:
        starting = [] if self.exchange else list(self.members)
        name = self.exchange
        while starting:
            for member in readable(starting, 0.1):
                try:
                    name = member.calls.receive()
                except EOFError:
                    raise WorkerError(f"The workers could not start. {member.obituary()}") from None
                starting.remove(member)
        self.exchange = name

    def begin_call(self) -> None:
        self.calls_made += 1
        self._wiring.clear()
        os.ftruncate(self._ledger, 0)

    def abandon(self) -> None:
        """Tells the workers to wait for each other no more."""
        self._wiring.abandon()

    def note_imports(self, modules: dict[str, str]) -> None:
        self._modules.update({name: (p, _stamp(name, p)) for name, p in modules.items()})

    def is_current(self) -> bool:
        """Whether the workers are alive, and as new ones would be."""
        return (
            self.usable
            and all(member.process.status() is None for member in self.members)
            and self._environment == _start_environment()
            and all(_is_unchanged(name, *entry) for name, entry in self._modules.items())
        )

    def close(self, gently: bool = True) -> None:
        """Idle workers get a moment to run their exit handlers."""
        self.usable = False
        try:
            for member in self.members:
                member.calls.end.close()
            deadline = time.monotonic() + (_EXIT_SECONDS if gently and self.exchange else 0)
            for member in self.members:
                while member.process.status() is None and time.monotonic() < deadline:
                    time.sleep(0.005)
        finally:
            for member in self.members:
                member.kill()
            self.let_go()

    def let_go(self) -> None:
        """Closes this process's descriptors. In a forked child that leaves the workers alone."""
        self._descriptors.close()


def readable(members: list[Member], seconds: float) -> list[Member]:
    poll = select.poll()
    for member in members:
        poll.register(member.calls.end, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [member for member in members if member.calls.end.fileno() in ready]


def _start_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


class _Stamp(NamedTuple):
    file: tuple[int, int] | None
    # The caller's own import of the module, which a reload replaces.
    spec: Any
    path: tuple[str, ...]


def _stamp(name: str, path: str) -> _Stamp:
    try:
        status = os.stat(path)
        file = status.st_mtime_ns, status.st_size
    except OSError:
        file = None
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return _Stamp(file, spec, tuple(os.path.abspath(entry) for entry in map(str, sys.path)))


def _is_unchanged(name: str, path: str, old: _Stamp) -> bool:
    new = _stamp(name, path)
    if old.spec is not None:
        return new.file == old.file and new.spec is old.spec
    # Only the workers had imported it. Its name must still lead to the same file.
    return new.file == old.file and (new.spec.origin == path if new.spec else new.path == old.path)
