"""Lion (Chen et al. 2023)."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from nano_accel.optim.optimizer import WithMoments
from nano_accel.system import torch_private


class Lion(WithMoments):
    """Moves each weight by `lr` against the sign of its momentum. Half of Adam's memory.

    >>> optimizer = Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
    """

    _moments = ("exp_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, group: dict[str, Any], *lists: list[Any]) -> None:
        foreach = torch_private.foreach
        parameters, gradients, exp_avgs = lists
        lr, (beta1, beta2) = float(group["lr"]), group["betas"]
        if group["weight_decay"]:
            foreach.mul_(parameters, 1 - lr * group["weight_decay"])
        directions = foreach.lerp(exp_avgs, gradients, 1 - beta1)
        foreach.sign_(directions)
        foreach.add_(parameters, directions, alpha=-lr)
        foreach.lerp_(exp_avgs, gradients, 1 - beta2)
