"""Functions that can be sharded only as several others. Each gives None to be left as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.distributed.split.rules import layers
from nano_accel.graph.deferred import pending

# Records a torch function, or runs it: run(function, *args, **kwargs).
Run = Callable[..., Any]


def _cross_entropy(run: Run, function: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    """Each worker has its samples' losses, and the caller adds them up."""
    reduction = options["reduction"]
    if not pending(input) or reduction not in ("mean", "sum"):
        return None
    if not layers.is_by_sample(input, target, options):
        return None
    count = run(Tensor.sum, run(Tensor.ne, target, options["ignore_index"]))
    if not count:
        return None
    total = run(Tensor.sum, run(function, input, target, **options | {"reduction": "none"}))
    return run(Tensor.div, total, count) if reduction == "mean" else total


def _recurrence(
    run: Run, function: Any, input: Tensor, state: Any, weights: Sequence[Tensor], *options: Any
) -> Any:
    """A layer at a time, so that the caller can draw the dropout between them."""
    if len(options) != 6 or type(options[0]) is not bool:  # it is a packed sequence
        return None
    has_biases, count, p, training, both_ways, batch_first = options
    if not (p and training and count > 1):
        return None
    x, ends = run(Tensor.transpose, input, 0, 1) if batch_first else input, []
    ways, each = 1 + both_ways, len(weights) // count
    for layer in range(count):
        x = run(F.dropout, x, p=p, training=True) if layer else x
        states = [state] if isinstance(state, Tensor) else state
        own = [run(Tensor.narrow, part, 0, layer * ways, ways) for part in states]
        given = own if function is torch.lstm else own[0], weights[layer * each :][:each]
        x, *end = run(function, x, *given, has_biases, 1, 0.0, True, both_ways, False)
        ends.append(end)
    x = run(Tensor.transpose, x, 0, 1) if batch_first else x
    return x, *(run(torch.cat, [*parts]) for parts in zip(*ends, strict=True))


def picked_rows(
    run: Run, function: Any, input: Tensor, weight: Tensor, **options: Any
) -> tuple[Tensor, int] | None:
    """A lookup in the batch's distinct rows, so that no worker gets the table. Also their count."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or not input.numel():
        return None
    distinct, places = torch.unique(input, return_inverse=True)
    padding = options["padding_idx"]
    rows = F.embedding(distinct, weight, padding, sparse=options["sparse"])
    if padding is not None:
        found = (distinct == padding % len(weight)).nonzero()
        padding = int(found) if len(found) else None
    options |= {"padding_idx": padding, "sparse": False}
    return run(function, places.to(input.dtype), rows, **options), len(distinct)


DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    **dict[object, Any].fromkeys(layers.RECURRENCES, _recurrence),
}
