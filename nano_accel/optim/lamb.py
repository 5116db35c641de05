"""Lamb (You et al. 2020)."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from nano_accel.optim.optimizer import WithMoments
from nano_accel.system import torch_private

_LARGEST_NORM = 10


class Lamb(WithMoments):
    """Adam without bias correction, with each tensor's step scaled to its norm. For large batches.

    >>> optimizer = Lamb(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _update(self, group: dict[str, Any], *lists: list[Any]) -> None:
        foreach = torch_private.foreach
        parameters, gradients, exp_avgs, exp_avg_sqs = lists
        beta1, beta2 = group["betas"]
        foreach.lerp_(exp_avgs, gradients, 1 - beta1)
        foreach.mul_(exp_avg_sqs, beta2)
        foreach.addcmul_(exp_avg_sqs, gradients, gradients, 1 - beta2)
        denominators = foreach.sqrt(exp_avg_sqs)
        foreach.add_(denominators, group["eps"])
        if not group["eps"]:  # 0 / 0 at a pruned weight would spread through the norm
            foreach.clamp_min_(
                denominators, [torch.finfo(denominator.dtype).tiny for denominator in denominators]
            )
        updates = foreach.div(exp_avgs, denominators)
        if group["weight_decay"]:
            foreach.add_(updates, parameters, alpha=group["weight_decay"])
        norms = zip(foreach.norm(parameters), foreach.norm(updates), strict=True)
        ratios = [
            torch.where((own == 0) | (update == 0), 1, own.clamp(max=_LARGEST_NORM) / update)
            for own, update in norms
        ]
        foreach.addcmul_(parameters, updates, ratios, -float(group["lr"]))
