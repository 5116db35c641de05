"""The CPU's features and topology, cgroup limits, and which cores each worker is pinned to."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from nano_accel.errors import ConfigError
from nano_accel.system import operating_system, torch_private

ROOT = Path("/")
CAN_PIN = operating_system.IS_LINUX and hasattr(os, "sched_setaffinity")

_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "asimdhp"),
}


class Core(NamedTuple):
    """A physical core: its NUMA node, and the first hardware thread of it that we may use."""

    node: int
    cpu: int


@functools.cache
def _cpuinfo() -> dict[str, str]:
    if not operating_system.IS_LINUX:
        return torch_private.cpu_facts()
    first = _read(ROOT / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def name() -> str:
    info = _cpuinfo()
    if "CPU part" in info:
        return f"{platform.machine()} ({'; '.join(_arm_cores())})"
    if "model name" not in info:
        return platform.processor() or platform.machine()
    if "cpu family" not in info:
        return info["model name"]
    return f"{info['model name']} (family {info.get('cpu family')}, model {info.get('model')})"


@functools.cache
def _arm_cores() -> list[str]:
    """Each kind of core. ARM's have no model name, and one CPU may mix several."""
    pattern = r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)"
    kinds = set(re.findall(pattern, _read(ROOT / "proc/cpuinfo"), re.DOTALL))
    return [f"implementer {implementer}, part {part}" for implementer, part in sorted(kinds)]


def has(*features: str) -> bool:
    """Whether the CPU has any of these instruction sets, as /proc/cpuinfo spells them."""
    info = _cpuinfo()
    flags = info.get("flags", info.get("Features", "")).replace("_", "").split()
    return any(feature.replace("_", "") in flags for feature in features)


def has_native(dtype: torch.dtype) -> bool:
    """Whether the CPU computes in `dtype` itself. Otherwise PyTorch emulates it, slowly."""
    return dtype not in _NATIVE or has(*_NATIVE[dtype])


def allowed() -> list[int]:
    """The hardware threads in this process's affinity mask, which a cpuset narrows."""
    return sorted(os.sched_getaffinity(os.getpid()) if CAN_PIN else range(os.cpu_count() or 1))


def physical_cores(threads: Sequence[int], root: Path = ROOT) -> list[Core]:
    """One entry for each physical core among `threads`, ordered by NUMA node."""
    if not operating_system.IS_LINUX:
        import psutil

        return [Core(0, cpu) for cpu in sorted(threads)[: psutil.cpu_count(logical=False)]]
    cores: dict[str, Core] = {}
    for cpu in sorted(threads):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        cores.setdefault(siblings, Core(node, cpu))
    return sorted(cores.values())


def quota(root: Path = ROOT) -> int | None:
    """How many cores' worth of time the cgroups allow, rounded up; None without a limit."""
    limits = []
    for folder in _cgroups("cpu", root):
        version_1 = [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        time, period = _read(folder / "cpu.max").split() or version_1
        if time.isdigit() and period.isdigit():
            limits.append(math.ceil(int(time) / int(period)))
    return min(limits, default=None)


def memory_limit(root: Path = ROOT) -> int | None:
    """How many bytes the cgroups allow; None without a limit."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = (_read(folder / name) for folder in _cgroups("memory", root) for name in names)
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A parent's limit binds too, and in a container only the top folder is mounted.
        inner = Path(group.lstrip("/"))
        # Version 1's folder may list its controllers in another order, with a link for each.
        for name in {controllers, controllers and controller}:
            yield from (root / "sys/fs/cgroup" / name / part for part in (inner, *inner.parents))


def partition(
    cores: Sequence[Core], count: int, limit: int | None = None, load: Mapping[int, float] = {}
) -> list[tuple[int, ...]]:
    """Equal sets of `cores` for `count` workers, each inside one NUMA node where that fits.

    `load` says how much other jobs use each core. It changes which cores, never how many.
    """
    each = min(len(cores), limit or len(cores)) // count
    needed = max(each, 1) * count
    if load and needed < len(cores):
        free = [core for core in cores if not load.get(core.cpu)]
        least_used = sorted(cores, key=lambda core: load.get(core.cpu, 0))[:needed]
        cores = free if len(free) >= needed else sorted(least_used)
    if each == 0:
        return [(cores[rank % len(cores)].cpu,) for rank in range(count)]
    core_sets: list[tuple[int, ...]] = []
    spare: list[int] = []
    for node in sorted({core.node for core in cores}):
        own = [core.cpu for core in cores if core.node == node]
        used = len(own) - len(own) % each
        core_sets += [tuple(own[start : start + each]) for start in range(0, used, each)]
        spare += own[used:]
    core_sets += [tuple(spare[start : start + each]) for start in range(0, len(spare), each)]
    return core_sets[:count]


def assign(
    count: int, chosen: Sequence[tuple[int, ...]] | None, load: Mapping[int, float] = {}
) -> list[tuple[int, ...]]:
    """The cores of each worker: the user's choice, checked, or equal parts of this machine."""
    threads = allowed()
    if chosen is None:
        return partition(physical_cores(threads), count, quota(), load)
    forbidden = sorted({cpu for cores in chosen for cpu in cores} - set(threads))
    if forbidden:
        raise ConfigError(
            f"cpu_for_each_process names cores {forbidden}, which this process may not use.\n"
            f"Choose among {threads}, or leave it out to share the cores evenly."
        )
    return list(chosen)


def busy() -> list[int]:
    """The cores that are in use now. Only so can a job in another container be seen."""
    import psutil  # slow to import, and most calls never get here

    return [cpu for cpu, used in enumerate(psutil.cpu_percent(0.1, percpu=True)) if used > 50]


def pin(cores: Sequence[int]) -> None:
    """Moves every thread of this process to `cores`. Threads made later inherit them."""
    for thread in _threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


@contextlib.contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    usual, before = allowed(), {}
    for thread in _threads():
        with contextlib.suppress(ProcessLookupError):
            before[thread] = os.sched_getaffinity(thread)
    pin(cores)
    try:
        yield
    finally:
        for thread in _threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, before.get(thread, usual))


@contextlib.contextmanager
def thread_pinned(cores: Sequence[int]) -> Iterator[None]:
    """The calling thread alone."""
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cores)
        yield
    finally:
        os.sched_setaffinity(0, before)


def _threads() -> list[int]:
    """The ids of this process's threads, if they can be pinned."""
    return list(map(int, os.listdir("/proc/self/task"))) if CAN_PIN else []


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
