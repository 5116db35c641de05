"""The contenders by name. To add a peer, write its function in `peers` and give it a row here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.contenders import peers
from benchmarks.contenders.peers import Place
from benchmarks.jobs.loops import Epoch, Loop


@dataclasses.dataclass(frozen=True)
class Contender:
    prepare: Callable[[Place, Loop], Epoch]
    # For a library job, whose loop can't be changed. None if the contender needs to change it.
    decorate: Callable[[Place, Any], Any] | None = None
    load: Callable[[], object] | None = None  # slow set-up that serves every job
    bf16: bool = False
    several: bool = False  # it uses `--processes` processes
    launched: bool = False  # the benchmark starts each of them, as torchrun would
    environment: str | None = None  # it runs in `.venv-<environment>`
    tuned: bool = False  # it starts with a tuned allocator, and with MKL at full width


def _accelerated(flags: Mapping[str, Any], place: Place, train: Any) -> Any:
    from nano_accel import accelerate  # here, so that no peer's process holds it

    return accelerate(train, num_processes=place.processes, **flags)


def _ours(several: bool = False, **flags: Any) -> Contender:
    decorate = functools.partial(_accelerated, flags)

    def prepare(place: Place, loop: Loop) -> Epoch:
        return loop._replace(train=decorate(place, loop.train)).epoch

    return Contender(prepare, decorate, bf16=flags.get("precision") == "bf16", several=several)


def _unchanged(place: Place, train: Any) -> Any:
    return train


def _jax(place: Place, loop: Loop) -> Epoch:
    from benchmarks.contenders import jax_loops

    return jax_loops.prepare(loop)


_FLOAT32_PEERS = {
    "plain": Contender(peers.plain, _unchanged),
    "tuned": Contender(peers.tuned, _unchanged, tuned=True),
    "compile": Contender(peers.compiled, load=peers.load_inductor, tuned=True),
    "ipex": Contender(peers.ipex, load=peers.load_ipex, environment="ipex", tuned=True),
    "zentorch": Contender(
        peers.zentorch, load=peers.load_zentorch, environment="peers", tuned=True
    ),
    "ddp": Contender(peers.tuned, several=True, launched=True, tuned=True),
}
# The best peer on a job is the fastest of these.
PEERS = _FLOAT32_PEERS | {
    f"{name}-bf16": dataclasses.replace(peer, bf16=True, decorate=None)
    for name, peer in _FLOAT32_PEERS.items()
}
OURS = {
    "ours": _ours(),
    "ours-auto": _ours(precision="auto"),
    "ours-bf16": _ours(precision="bf16"),
    "ours-n": _ours(several=True),
    "ours-n-forced": _ours(several=True, disable="tuning"),
}
# zentorch is made for inference, and some of its gradients are wrong. So its losses must follow
# those of the peer that draws the same random numbers.
MUST_FOLLOW = {"zentorch": "compile", "zentorch-bf16": "compile-bf16"}
CONTENDERS = OURS | PEERS | {"jax": Contender(_jax, environment="peers")}
