"""The base class of optimizers, and what Lion and Lamb share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nano_accel.config.validator import Setting
from nano_accel.errors import ConfigError
from nano_accel.optim import counting, first_state, state

# A step's temporaries are as large as the tensors it takes at once. These stay in the cache.
_ELEMENTS_AT_ONCE = 2**18


class Optimizer(torch.optim.Optimizer, abc.ABC):
    """An optimizer that counts its steps and tells sparsity which of its state to mask.

    >>> class Mine(Optimizer):
    ...     def preinitialize(self): ...  # fill self.state where it is empty
    ...     def step(self, closure=None): ...
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        counting.start(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        counting.start(self)  # a copy has no hooks

    @abc.abstractmethod
    def preinitialize(self) -> None:
        """Makes the state of each parameter that has none yet."""

    def state_names_to_sparsify(self) -> Sequence[str]:
        """The state that is 0 wherever its weight is pruned, if it has the weight's shape."""
        return list(dict.fromkeys(name for each in self.state.values() for name in each))

    def visit_state(self, visitor: Callable[[Tensor], Tensor | None]) -> None:
        """Calls `visitor` on each tensor of the state. A tensor that it gives takes the place."""
        state.visited(self.state, visitor)

    def post_load_state_dict(self) -> None:
        """Runs after `load_state_dict`, for a subclass to rebuild what it derives from state."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.post_load_state_dict()


class WithMoments(Optimizer):
    """Keeps moments, such as `exp_avg`, that start at 0, and steps lists of tensors."""

    _moments: tuple[str, ...]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = Setting(self.defaults | param_group, type(self).__name__).entries()
        for name in ("lr", "eps", "weight_decay"):
            if name in given:
                _check_number(given[name], torch.inf)
        if len(betas := given["betas"].items()) != 2:
            raise given["betas"].refused("two numbers")
        for beta in betas:
            _check_number(beta, 1)
        super().add_param_group(param_group)

    def preinitialize(self) -> None:
        learning = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        for parameter in first_state.with_progress(learning):
            self._moments_of(parameter)

    def state_names_to_sparsify(self) -> Sequence[str]:
        return list(self._moments)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(g, [p for p in g["params"] if p.grad is not None]) for g in self.param_groups]
        if any(p.grad.is_sparse or p.is_complex() for _, ready in work for p in ready):
            raise ConfigError(
                f"{type(self).__name__} takes only dense, real gradients.\n"
                "Give sparse or complex parameters to another optimizer."
            )
        for group, ready in work:
            for parameters in _batches(ready):
                moments = map(list, zip(*map(self._moments_of, parameters), strict=True))
                self._update(group, parameters, [p.grad for p in parameters], *moments)
        return loss

    def _moments_of(self, parameter: Tensor) -> list[Tensor]:
        own = self.state[parameter]
        for name in self._moments:
            if name not in own:
                own[name] = torch.zeros_like(parameter)
        return [own[name] for name in self._moments]

    @abc.abstractmethod
    def _update(self, group: dict[str, Any], *lists: list[Any]) -> None:
        """Steps with the lists of parameters, of gradients, and of each moment."""


def _check_number(setting: Setting, limit: float) -> None:
    if isinstance(setting.value, str) or setting.number(0, limit) == limit:
        raise setting.refused("a number of 0 or more" + (", below 1" if limit == 1 else ""))


def _batches(parameters: list[Tensor]) -> list[list[Tensor]]:
    batches: list[list[Tensor]] = []
    room = 0
    for parameter in parameters:
        if room <= 0:
            batches.append([])
            room = _ELEMENTS_AT_ONCE
        batches[-1].append(parameter)
        room -= parameter.numel()
    return batches
