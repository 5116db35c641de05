"""The class that algorithms derive from: it attaches, reports, and saves its progress."""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from nano_accel.config.validator import Setting
from nano_accel.errors import ConfigError, NanoAccelWarning
from nano_accel.sparse import attachment, saved, settings
from nano_accel.sparse.masking import Masking
from nano_accel.sparse.portable import Portable
from nano_accel.sparse.summary import Row, Summary


class SparsityAlgorithm(Masking):
    """Keeps a model's pruned weights at 0, and changes its masks at the update steps.

    >>> class Threshold(SparsityAlgorithm):
    ...     def update(self, optimizer):
    ...         for each in self.masked(optimizer):
    ...             each.mask = each.parameter.abs() > 0.01
    >>> Threshold(sparsity=0.0, update={"freq": 100}).attach(model, optimizer)
    """

    _keys: tuple[str, ...] = (*settings.COMMON, "update")
    _updating = False

    def __init__(self, sparsity: Any = None, **options: Any) -> None:
        name, given = type(self).__name__, sparsity
        if not isinstance(given, Setting):
            given = Setting({"sparsity": sparsity, **options}, name)
        self._settings = settings.parse(given, name, self._keys)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update" in vars(cls):
            cls.update = _completed(vars(cls)["update"])  # type: ignore[method-assign]

    def __call__(self, module: nn.Module) -> None:
        """For `model.apply(algorithm)`, which calls this on each layer and then on the model."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if sum(frame.f_code is nn.Module.apply.__code__ for frame in frames) <= 1:
            self.attach(module)

    def attach(self, *targets: nn.Module | Optimizer) -> None:
        """Masks a model, and tracks the steps of its optimizers: `attach(model, optimizer)`."""
        for target in targets or [None]:
            if not isinstance(target, (nn.Module, Optimizer)):
                raise ConfigError(
                    f"attach got a {type(target).__name__}.\nCall it as attach(model, optimizer)."
                )
        for message in attachment.attach(self, *targets):
            warnings.warn(message, NanoAccelWarning, stacklevel=2)

    def register_hook(self, hook: Callable[[str, float, float], Any]) -> None:
        """Calls `hook(name, target, actual)` for each parameter, when attached and at updates."""
        for member in self._members():
            member._reporters += (Portable(hook),)

    def summary(self) -> Summary:
        """Each parameter's target, as of its last update, and its actual sparsity."""
        rows = (Row(m.name, tuple(m.mask.shape), m.target, m.actual) for m in self.masked())
        return Summary(tuple(rows))

    def state_dict(self) -> dict[str, Any]:
        """The step and the random state. The masks are in the model's state dict."""
        return saved.dump(self) if self._pending is None else saved.checked(self._pending)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = saved.checked(state)
        if self._model is None:
            self._pending = state
        else:
            saved.check_fit(state, [m.name for m in self.masked()], len(self._members()))
            saved.restore(self, state)


def attached(model: nn.Module) -> SparsityAlgorithm | None:
    """The algorithm that the model carries, if any: `sparse.attached(model).summary()`."""
    return next(iter(attachment.within(model)), None)


def _completed(update: Callable[..., None]) -> Callable[..., None]:
    """Surrounds a subclass's `update`, so that calling it by hand is enough."""

    @functools.wraps(update)
    def complete(self: SparsityAlgorithm, optimizer: Optimizer | None = None) -> None:
        if self._updating or self._members() != [self]:  # under `super()`, or a group
            return update(self, optimizer)
        if self._model is None:
            raise ConfigError("There is nothing to update.\nCall attach(model, optimizer) first.")
        layers = self.masked(optimizer)
        for masked in self._all(optimizer):  # what grows again must start at 0
            masked.zero(optimizer)
        self._updating = True
        try:
            with torch.no_grad():
                self._aim(layers)
                update(self, optimizer)
        finally:
            self._updating = False
        for masked in self._all(optimizer):
            masked.zero(optimizer)
        if isinstance(optimizer, LBFGS):  # its history would move the pruned weights
            for state in filter(None, optimizer.state.values()):
                state["n_iter"] = 0
        self._report(layers)

    return complete
