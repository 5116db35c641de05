"""One pass over an evaluation loader."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

import nano_accel
from nano_accel.runner import batches, counting, feed
from nano_accel.runner.batches import Outcome
from nano_accel.runner.callbacks import Hooks
from nano_accel.runner.train_step import Step


def evaluate(
    step: Step,
    loader: Any,
    hooks: Hooks,
    limit: int | None,
    own_batches: bool,
    on_batch: Callable[[], bool],
) -> dict[str, float] | None:
    """The means over at most `limit` batches, or None once `on_batch` says to give up."""
    run = hooks.run
    modes = [(module, module.training) for module in run.model.modules()]
    outcomes: list[Outcome] = []
    round_robin = own_batches and isinstance(loader, torch.utils.data.DataLoader)
    run.model.eval()
    try:
        hooks.fire("on_eval_start")
        hooks.fire("on_eval_epoch_start")
        remaining = counting.start(loader)
        for item in remaining:
            run.batch, samples = counting.unpack(item)
            hooks.fire("on_eval_batch_start")
            with torch.no_grad():
                _, own = batches.outcome(step(run.model, run.batch), samples)
            # In the loader's order, and without a worker that only fills an uneven end.
            round_ = nano_accel.all_gather(own) if round_robin else [own]
            outcomes += round_
            run.metrics = dict(own.metrics)
            hooks.fire("on_eval_batch_end")
            if round_robin and len(round_) < nano_accel.world_size():
                next(remaining, None)  # until the loader ends, collectives leave that worker out
            if on_batch():
                return None
            if limit is not None and len(outcomes) >= limit:
                break
        if not outcomes:
            raise feed.empty("evaluation")
        metrics = batches.means(itertools.islice(outcomes, limit))
        run.metrics = dict(metrics)
        hooks.fire("on_eval_epoch_end")
        hooks.fire("on_eval_end")
        return metrics
    finally:
        if modes[0][1]:
            run.model.train()  # a model's own `train` may do more than set the flags
        for module, training in modes:
            module.training = training
