"""A lookup with `max_norm` rewrites the rows that it reads, which every worker must do alike."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nano_accel.distributed.comm.group import Group
from nano_accel.engine.job import Join
from nano_accel.hooks.calls import Args, Kwargs, Proceed


def is_rewritten(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None


def over_workers(
    group: Group, join: Join, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs
) -> Any:
    """Rewrites the rows of all the workers' batches, as one large batch would."""
    if function not in (F.embedding, F.embedding_bag) or kwargs.get("max_norm") is None:
        return proceed(function, args, kwargs)
    ids, weight = args[:2]
    own = (ids.values() if ids.is_nested else ids).unique().tolist()
    gathered = group.all_gather_object(own, f"a lookup with max_norm in {tuple(weight.shape)}")
    rows = sorted(set().union(*gathered[: join.active(group)]))
    options = {name: kwargs[name] for name in ("max_norm", "norm_type")}
    with torch.no_grad():
        proceed(F.embedding, (torch.tensor(rows, dtype=torch.int64), weight), options)
    # A second pass could round this worker's rows again.
    return proceed(function, args, kwargs | {"max_norm": None})
