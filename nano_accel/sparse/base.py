"""What every algorithm does: attach, track the steps, report, and save its progress."""

from __future__ import annotations

import abc
import functools
import random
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
from nano_accel.sparse import attachment, distribution, first_masks, saved, settings
from nano_accel.sparse.loading import DenseLoading
from nano_accel.sparse.masked import Masked
from nano_accel.sparse.portable import Portable
from nano_accel.sparse.summary import Row, Summary


class SparsityAlgorithm(abc.ABC):
    """Keeps a model's pruned weights at 0, and changes its masks at the update steps.

    >>> class Threshold(SparsityAlgorithm):
    ...     def update(self, optimizer):
    ...         for each in self.masked(optimizer):
    ...             each.mask = each.parameter.abs() > 0.01
    >>> Threshold(sparsity=0.0, update={"freq": 100}).attach(model, optimizer)
    """

    # Whether `update` reads `dense_gradient`.
    needs_dense_gradient = False
    _keys: tuple[str, ...] = (*settings.COMMON, "update")
    _model: nn.Module | None = None
    _loading: DenseLoading | None = None
    _pending: dict[str, Any] | None = None  # a state that was loaded before `attach`
    _masked: tuple[Masked, ...] = ()
    _reporters: tuple[Portable, ...] = ()
    _seed = _draws = 0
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

    @abc.abstractmethod
    def update(self, optimizer: Optimizer | None) -> None:
        """Sets new masks. What they prune is then zeroed, in the weights and in `optimizer`."""

    @property
    def step(self) -> int:
        """How many optimizer steps have been taken."""
        return max((m.step for m in self.masked()), default=(self._pending or {}).get("step", 0))

    def attach(self, *targets: nn.Module | Optimizer) -> None:
        """Masks a model, and tracks the steps of its optimizers: `attach(model, optimizer)`."""
        for target in targets or [None]:
            if not isinstance(target, (nn.Module, Optimizer)):
                raise ConfigError(
                    f"attach got a {type(target).__name__}.\nCall it as attach(model, optimizer)."
                )
        for message in attachment.attach(self, *targets):
            warnings.warn(message, NanoAccelWarning, stacklevel=2)

    def masked(self, optimizer: Optimizer | None = None) -> list[Masked]:
        """The sparsified parameters, or those of them that `optimizer` steps."""
        return _stepped([m for member in self._members() for m in member._masked], optimizer)

    def generator(self) -> torch.Generator:
        """Fresh random numbers that are the same on every worker, and after a resume."""
        self._draws += 1
        seed = random.Random(f"{self._seed} {self._draws}").getrandbits(63)
        return torch.Generator().manual_seed(seed)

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

    def _members(self) -> list[SparsityAlgorithm]:
        return [self]

    def _all(self, optimizer: Optimizer | None = None) -> list[Masked]:
        return _stepped([e for m in self.masked() for e in (m, m.bias) if e], optimizer)

    def _aim(self, layers: list[Masked]) -> None:
        for glob, schedule in self._settings.schedules:
            own = [masked for masked in layers if masked.glob == glob]
            if own and schedule is not None:
                sparsity = schedule(max(masked.step for masked in own))
                targets = distribution.targets(self._settings.distribution, own, sparsity)
                for masked, target in zip(own, targets, strict=True):
                    masked.target = target

    def _draw(self, layers: list[Masked]) -> None:
        """The masks of step 0."""
        if 0 in self._settings.updates:
            for masked in layers:
                masked.mask = torch.ones_like(masked.mask)
            self._aim(layers)
            for masked in layers:
                masked.mask = first_masks.draw(self._settings.init_method, masked, self.generator())
                if self._settings.schedules[0][1] is None:
                    masked.target = masked.actual

    def _prepare(self, masked: Masked) -> None:
        updates = self._settings.updates
        masked.keeps_dense = self.needs_dense_gradient and (
            not updates or masked.step + 1 in updates
        )
        if updates:  # otherwise the user's own call of `update` is still to come
            masked.forget_dense()

    def _report(self, layers: list[Masked]) -> None:
        for hook in self._reporters:
            for masked in layers:
                hook(masked.name, masked.target, masked.actual)

    def _before_step(self, optimizer: Optimizer) -> None:
        for masked in self._all(optimizer):
            masked.before_step(optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        for masked in self._all(optimizer):
            masked.after_step(optimizer)
        for member in self._members():
            layers = member.masked(optimizer)
            step = max((masked.step for masked in layers), default=0) + 1
            for masked in layers:
                masked.step = step
            if layers and step in member._settings.updates:
                member.update(optimizer)
            for masked in layers:
                member._prepare(masked)


def _stepped(layers: list[Masked], optimizer: Optimizer | None) -> list[Masked]:
    if optimizer is None:
        return layers
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [masked for masked in layers if id(masked.parameter) in held]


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
