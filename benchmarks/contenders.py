"""Who is timed. To add a peer, write its function in `peers` and give it a row here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from benchmarks import peers
from benchmarks.peers import Epoch, Place
from benchmarks.suite import Workload


@dataclasses.dataclass(frozen=True)
class Contender:
    prepare: Callable[[Place, Workload], Epoch]
    bf16: bool = False
    several: bool = False  # it uses `--processes` processes
    launched: bool = False  # the benchmark starts each of them, as torchrun would
    needs_ipex: bool = False  # it runs in the IPEX environment
    tuned_allocator: bool = False  # it gets one from its environment


def _accelerated(place: Place, workload: Workload, **flags: Any) -> Epoch:
    from nano_accel import accelerate  # here, so that no peer's process holds it

    chosen: Any = {"num_processes": place.processes, "precision": "bf16" if place.bf16 else None}
    return workload._replace(train=accelerate(workload.train, **chosen | flags)).epoch


def _ours(several: bool = False, **flags: Any) -> Contender:
    prepare = functools.partial(_accelerated, **flags)
    return Contender(prepare, several=several, needs_ipex="use_ipex" in flags)


def _in_both_precisions() -> dict[str, Contender]:
    tuned = Contender(peers.tuned, tuned_allocator=True)
    launched = functools.partial(dataclasses.replace, several=True, launched=True)
    rows = {"plain": Contender(peers.plain), "tuned": tuned, "ddp": launched(tuned)}
    tools = {
        "accelerate": peers.accelerate,
        "fabric": peers.fabric,
        "compile": peers.compiled,
        "ipex": peers.ipex,
    }
    for name, prepare in tools.items():
        one = Contender(prepare, needs_ipex=name == "ipex", tuned_allocator=True)
        rows |= {f"{name}-1": one, f"{name}-n": launched(one)}
    rows |= {
        "ours-1": _ours(),
        "ours-n": _ours(several=True),
        "ours-n-local": _ours(several=True, sync_batchnorm=False),
        "ours-n-tables": _ours(several=True, shard_embeddings=True),
        "ours-1-compile": _ours(compile=True),
        "ours-1-ipex": _ours(use_ipex=True),
    }
    return rows | {f"{name}-bf16": dataclasses.replace(c, bf16=True) for name, c in rows.items()}


CONTENDERS = _in_both_precisions() | {"ours-auto": _ours(precision="auto", num_processes="auto")}


def is_ours(name: str) -> bool:
    return name.startswith("ours")


def usual(native_bf16: bool) -> list[str]:
    """What `all` means: each tool in float32, and in bf16 where this CPU has it."""
    tools = [f"{tool}-{n}" for tool in ("accelerate", "fabric", "compile", "ipex") for n in "1n"]
    names = ["plain", "tuned", "ddp", *tools, "ours-1", "ours-n"]
    return [*names, *(f"{name}-bf16" for name in names if native_bf16)]
