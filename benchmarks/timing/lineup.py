"""Who runs on a set of jobs, unless the command names them."""

from __future__ import annotations

from collections.abc import Collection

from benchmarks.contenders.catalog import CONTENDERS, MUST_FOLLOW, PEERS

# Where memory holds only some at a time, the first of these take turns with each other.
_FIRST = ("plain", "ours", "ours-auto", "ours-bf16", "tuned", "tuned-bf16", "compile")


def for_a_run(set_name: str, winners: Collection[str] | None, has_bf16: bool) -> list[str]:
    """Every peer until the `winners` are known. Emulated bf16 would only be slow."""
    if set_name == "library":
        return ["plain", "tuned", "ours"]
    # Autocast on an untuned loop is in no definition of the best peer.
    peers = PEERS.keys() - {"plain-bf16"} if winners is None else winners
    last = "jax" if set_name == "tiny" else "ours-n"
    chosen = {"plain", "ours", "ours-auto", "ours-bf16", last, *peers}
    chosen |= {leader for name, leader in MUST_FOLLOW.items() if name in chosen}
    ordered = (name for name in dict.fromkeys((*_FIRST, *CONTENDERS)) if name in chosen)
    return [name for name in ordered if has_bf16 or not CONTENDERS[name].bf16]


def for_a_quick_reading(set_name: str) -> list[str]:
    return ["tuned", "ours"] if set_name == "library" else ["plain", "tuned", "ours"]
