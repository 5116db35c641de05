"""Who is timed. To add a peer, write its function in `peers` and give it a row here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from benchmarks import peers, workloads
from benchmarks.peers import Epoch, Loader, Place


@dataclasses.dataclass(frozen=True)
class Contender:
    prepare: Callable[[Place, nn.Module, Optimizer, Loader], Epoch]
    bf16: bool = False
    several: bool = False  # it uses `--processes` processes
    launched: bool = False  # the benchmark starts each of them, as torchrun would
    needs_ipex: bool = False  # it runs in the IPEX environment


def _ours(
    place: Place, model: nn.Module, optimizer: Optimizer, loader: Loader, **flags: Any
) -> Epoch:
    from nano_accel import accelerate  # here, so that no peer's start-up pays for it

    chosen: Any = {"num_processes": place.processes, "precision": "bf16" if place.bf16 else None}
    train = accelerate(workloads.train, **chosen | flags)
    return lambda: train(model, optimizer, loader)


def _in_both_precisions() -> dict[str, Contender]:
    rows = {"plain": Contender(peers.plain), "ddp": Contender(peers.ddp, False, True, True)}
    tools = {
        "accelerate": peers.accelerate,
        "fabric": peers.fabric,
        "compile": peers.compiled,
        "ipex": peers.ipex,
    }
    for name, prepare in tools.items():
        one = rows[f"{name}-1"] = Contender(prepare, needs_ipex=name == "ipex")
        rows[f"{name}-n"] = dataclasses.replace(one, several=True, launched=True)
    rows |= {
        "ours-1": Contender(_ours),
        "ours-n": Contender(_ours, several=True),
        "ours-n-local": Contender(functools.partial(_ours, sync_batchnorm=False), several=True),
        "ours-n-tables": Contender(functools.partial(_ours, shard_embeddings=True), several=True),
        "ours-1-compile": Contender(functools.partial(_ours, compile=True)),
        "ours-1-ipex": Contender(functools.partial(_ours, use_ipex=True), needs_ipex=True),
    }
    return rows | {f"{name}-bf16": dataclasses.replace(c, bf16=True) for name, c in rows.items()}


CONTENDERS = _in_both_precisions() | {
    "ours-auto": Contender(functools.partial(_ours, precision="auto", num_processes="auto"))
}


def is_ours(name: str) -> bool:
    return name.startswith("ours")


def usual(native_bf16: bool) -> list[str]:
    """Each tool in the lowest precision that this CPU has. IPEX's float32 can be its best."""
    tools = [f"{tool}-{n}" for tool in ("accelerate", "fabric", "compile", "ipex") for n in "1n"]
    both = ["plain", "ddp", "ours-1", "ours-n", "ours-n-local"]
    rest = ["ipex-1", *(f"{name}-bf16" for name in (*both, *tools))] if native_bf16 else tools
    return [name for name in CONTENDERS if name in (*both, *rest, "ours-auto")]
