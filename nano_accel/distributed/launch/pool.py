"""The worker pool: starts workers, keeps them warm between calls, and ends them."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import time
from typing import Any, NamedTuple

from nano_accel.config.flags import Config
from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.gloo import LOOPBACK
from nano_accel.distributed.comm.shm_transport import ShmHandles
from nano_accel.distributed.ddp.transfer import files
from nano_accel.distributed.ddp.transfer.messages import Start
from nano_accel.distributed.launch import claims, limits
from nano_accel.distributed.launch.member import EXIT_SECONDS, Member, readable
from nano_accel.errors import ConfigError, WorkerError
from nano_accel.system import cpus

# A process reads these once, when it starts or loads a library.
_READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_TUNABLES", "TORCH_", "ATEN_", "GLOO_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "HF_", "TRANSFORMERS_"),
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OTHER_PINNING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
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


class PoolSpec(NamedTuple):
    """What a pool is started with. Calls with equal specs can use the same workers."""

    cores: tuple[tuple[int, ...], ...]
    starter: str
    # None for shared memory.
    backend: str | None
    # The user named no cores, so a pool may take others that are free, as many as `cores` has.
    movable: bool = False
    # Whether it is for split mode, in which the first list of cores is the caller's.
    is_split: bool = False

    @classmethod
    def of(cls, config: Config) -> PoolSpec:
        cores = tuple(cpus.assign(config.num_processes, config.cpu_for_each_process))
        movable = config.cpu_for_each_process is None and cpus.CAN_PIN
        return cls(cores, config.distributed_backend, config.process_group_backend, movable)

    def choose(self, taken: collections.Counter[int]) -> claims.Cores:
        if not self.movable:
            return self.cores
        if (cpus.quota() or math.inf) < len(cpus.allowed()):
            taken = taken | collections.Counter(cpus.busy())
        return tuple(cpus.assign(len(self.cores), None, taken))

    def start(self) -> Pool:
        return Pool(self)

    def environment(self, rank: int) -> dict[str, str]:
        chosen = {name: v for name, v in os.environ.items() if name not in _OTHER_PINNING}
        chosen.update(dict.fromkeys(_THREAD_COUNTS, str(len(self.cores[rank]))))
        if not chosen.get("PYTHONHASHSEED", "").isdigit():
            chosen["PYTHONHASHSEED"] = "0"  # sets of strings must have one order in all workers
        return {**chosen, **LOOPBACK} if self.backend else chosen


class Pool:
    def __init__(self, spec: PoolSpec) -> None:
        self.spec, self.calls_made = spec, 0
        self.members: list[Member] = []
        self._ledger: int | None = None
        # That of the current call.
        self.timeout: float | None = None
        # The name of the workers' group, once they are ready.
        self.group_name: str | None = None
        self.usable, self.pinned, self.cores = True, cpus.CAN_PIN, spec.cores
        self._environment = _start_environment()
        self._modules: dict[str, tuple[str, Any]] = {}
        self._descriptors = contextlib.ExitStack()
        try:
            self._start()
        except BaseException as error:
            self.close(gently=False)
            if isinstance(error, OSError):
                raise WorkerError(f"The workers could not start: {error}.") from error
            raise

    def _start(self) -> None:
        limits.check(len(self.spec.cores))
        cores = self.cores = self._descriptors.enter_context(claims.claimed(self.spec.choose))
        self._ledger = memfd.create()
        self._descriptors.callback(os.close, self._ledger)
        shared = [self._ledger]
        # The second transport is for the forked copies that make a periodic write-back.
        for _ in range(2):
            for descriptor in ShmHandles.create(len(cores)).descriptors():
                self._descriptors.callback(os.close, descriptor)
                shared.append(descriptor)
        self._handles = ShmHandles.from_descriptors(shared[1 : 1 + len(shared) // 2])
        every = [core for own in cores for core in own]
        spin = len(set(every)) == len(every) <= (cpus.quota() or len(every))
        for rank in range(len(cores)):
            self.members.append(Member(rank, self.spec.starter, self.spec.environment(rank)))
            self._descriptors.push(self.members[-1].descriptors)
        for member in self.members:
            start = Start(member.rank, cores[member.rank], spin, self.spec.backend)
            member.send(start, [member.log, *shared])

    def wait_until_ready(self) -> None:
        starting = [] if self.group_name else list(self.members)
        name = self.group_name
        while starting:
            for member in readable(starting, 0.1):
                try:
                    name = member.calls.receive()
                except EOFError:
                    raise WorkerError(
                        f"The workers could not start. {member.exit_message()}"
                    ) from None
                starting.remove(member)
            for member in starting:
                if self.timeout is not None and member.seconds_stopped() > self.timeout:
                    raise WorkerError(f"The workers could not start. {member.stack()}")
                if member.process.status() is not None and not readable([member], 0):
                    raise WorkerError(f"The workers could not start. {member.exit_message()}")
        self.group_name = name

    def begin_call(self) -> None:
        self.calls_made += 1
        self._handles.clear()
        if self._ledger is not None:
            os.ftruncate(self._ledger, 0)

    def abandon(self) -> None:
        """Cancels the workers' collectives, for the rest of the call."""
        self._handles.abandon()

    def record_imports(self, modules: dict[str, str]) -> None:
        self._modules.update({name: (p, _stamp(name, p)) for name, p in modules.items()})

    def is_current(self) -> bool:
        """Whether the workers are alive, and as new ones would be."""
        return (
            self.usable
            and all(member.process.status() is None for member in self.members)
            and all(member.seconds_stopped() < 0 for member in self.members)
            and self._environment == _start_environment()
            and all(_is_unchanged(name, *entry) for name, entry in self._modules.items())
        )

    def close(self, gently: bool = True) -> None:
        """Idle workers get a moment to run their exit handlers."""
        self.usable = False
        try:
            for member in self.members:
                member.calls.end.close()
            deadline = time.monotonic() + (EXIT_SECONDS if gently and self.group_name else 0)
            for member in self.members:
                while member.process.status() is None and time.monotonic() < deadline:
                    time.sleep(0.005)
        finally:
            for member in self.members:
                member.kill()
            if self._ledger is not None:
                files.remove_drafts(self._ledger, len(self.members))
            self.close_descriptors()

    def close_descriptors(self) -> None:
        """Closes this process's descriptors. In a forked child that leaves the workers alone."""
        self._descriptors.close()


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
