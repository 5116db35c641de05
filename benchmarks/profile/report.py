"""Profiles a job in the processes that the benchmark times it in, and gives the tables."""

from __future__ import annotations

from benchmarks.contenders.catalog import CONTENDERS
from benchmarks.profile import kinds
from benchmarks.profile.breakdown import Breakdown
from benchmarks.reports.markdown import number, table
from benchmarks.timing.team import Plan, Team

# Every call has the same batches.
_SEED = 1


def of(job: str, name: str, plan: Plan, top: int) -> str:
    """A first call tunes. The second is timed as it is, and the third is profiled."""
    with Team(name, plan, [job]) as team:
        team.build(job)
        steps = team.ask("prepare")["steps"]
        team.ask("train", seed=_SEED)
        bare = team.ask("train", seed=_SEED)["seconds"]
        breakdown = Breakdown(**team.ask("profile", seed=_SEED))
    with Team("plain", plan, [job]) as team:
        team.build(job)
        team.ask("prepare")
        is_low = CONTENDERS[name].bf16 or name == "ours-auto"
        counted = team.ask("count_arithmetic", seed=_SEED, low_precision=is_low)
    whole, unit = sum(breakdown.parts.values()), "step" if steps > 1 else "run"
    head = (
        f"{job}, {name}: {number(bare / steps * 1e3)} ms a {unit}, "
        f"and {number(whole / steps * 1e3)} under the profiler"
    )
    return f"{head}\n\n{text(breakdown, steps, top, **counted)}"


def text(breakdown: Breakdown, steps: int, top: int, flops: float, peak: float) -> str:
    whole = sum(breakdown.parts.values())

    def cells(seconds: float) -> list[str]:
        return [f"{seconds / steps * 1e3:.3f}", f"{seconds / whole:.1%}"]

    parts = [[part, *cells(seconds)] for part, seconds in breakdown.parts.items() if seconds]
    operators = [
        [name, *cells(seconds), f"{calls / steps:.1f}"]
        for name, (seconds, calls) in list(breakdown.operators.items())[:top]
    ]
    rate = flops / seconds if (seconds := breakdown.parts[kinds.MATMULS]) else 0
    reached = (
        f"The {kinds.MATMULS} reach {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the measured "
        f"peak of {peak / 1e9:.0f}. "
        f"At the peak they would take {number(flops / peak / steps * 1e3)} ms."
    )
    tables = (
        table(["part", "ms", "share"], parts),
        table(["self time", "ms", "share", "calls"], operators),
    )
    return f"{tables[0]}\n\n{reached}\n\n{tables[1]}"
