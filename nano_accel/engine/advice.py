"""Reads a finished call's report for what would help most, and for why nothing was gained."""

from __future__ import annotations

from nano_accel.engine.job import Job
from nano_accel.ops import arithmetic
from nano_accel.system import native_library

# A part of the step that is smaller than this is not worth a change to the program.
_LARGE_SHARE = 0.25
# A loader's workers cost about a millisecond for each batch, and more for each epoch.
_SLOW_LOADING_SECONDS = 0.01


def for_job(job: Job) -> list[str]:
    """Ordered by the share of the step that each could save."""
    report, found = job.report, []
    shares = dict.fromkeys(report.spent, 0.0) | report.shares()
    in_models = shares["forward"] + shares["backward"]
    is_slow = report.spent["data"] > _SLOW_LOADING_SECONDS * report.steps > 0
    if shares["data"] > _LARGE_SHARE and is_slow:
        advice = f"more num_workers for the DataLoader: loading is {shares['data']:.0%} of a step"
        found.append((shares["data"], advice))
    if report.num_processes > 1 and shares["exchange"] > _LARGE_SHARE:
        advice = f"fewer processes: exchange and waiting are {shares['exchange']:.0%} of a step"
        found.append((shares["exchange"], advice))
    multiplies = not {"matmul", "convolution"}.isdisjoint(report.operators)
    is_bound = report.in_kernels > sum(report.spent[part] for part in report.shares()) / 2
    if (
        job.config.precision is None
        and (fast := arithmetic.fast_here())
        and multiplies
        and is_bound
    ):
        names = " and ".join(fast)
        advice = (
            f'precision="auto": this CPU has {names}, and the model is {in_models:.0%} of a step'
        )
        saved = in_models / (2 if arithmetic.BF16 in fast else 4)
        found.append((saved, advice))
    if report.steps and shares["other"] > 2 * _LARGE_SHARE:
        advice = f"a profiler: {shares['other']:.0%} of the time is in code that is not training"
        found.append((shares["other"] / 2, advice))
    return [advice for _, advice in sorted(found, reverse=True)]


def why_nothing_gained(job: Job) -> str | None:
    report = job.report
    if report.operators or report.acting_passes() or report.num_processes > 1 or job.warned:
        return None
    why_not = job.why_no_kernels()
    if why_not and job.dtypes:
        return f"{why_not}.\nTry precision=32."
    for name, calls in report.models.items():
        if calls.reason and not (job.dtypes and calls.reason.endswith("not the CPU")):
            return f"{name}: {calls.reason}."
    if why_not:
        return (
            f"{why_not}.\n"
            "Accelerate the code that runs the model, and call `model(x)`, not `model.forward(x)`."
        )
    if missing := native_library.why_missing():
        return f"{missing}."
    return (
        "the model's layers are too small, or of other kinds than we have kernels for.\n"
        "A larger batch may gain. To train many small models, run one on each core."
    )
