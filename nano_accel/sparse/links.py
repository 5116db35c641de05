"""The step hooks that tie an optimizer to an algorithm."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from nano_accel.optim.counting import is_inner_step
from nano_accel.sparse.masking import Masking

# Only the optimizer holds a link, so a model's copy or pickle has no optimizer in it.
_ATTRIBUTE = "_sparsity_links"
_known: weakref.WeakSet[Link] = weakref.WeakSet()
# The algorithms that an accelerated call drives, in place of their hooks.
driven: weakref.WeakSet[Masking] = weakref.WeakSet()


class Link:
    def __init__(self, algorithm: Masking, optimizer: Optimizer) -> None:
        self.algorithm, self.optimizer = algorithm, optimizer
        self._handles: list[RemovableHandle] = []
        vars(optimizer)[_ATTRIBUTE] = [*of(optimizer), self]
        _known.add(self)
        if algorithm not in driven:
            self.hook()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _known.add(self)

    def hook(self) -> None:
        self.unhook()
        self._handles = [
            self.optimizer.register_step_pre_hook(self._before),
            self.optimizer.register_step_post_hook(self._after),
        ]

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def remove(self) -> None:
        self.unhook()
        others = [link for link in vars(self.optimizer).pop(_ATTRIBUTE) if link is not self]
        if others:
            vars(self.optimizer)[_ATTRIBUTE] = others

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.algorithm._before_step(optimizer)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_inner_step(optimizer):
            self.algorithm._after_step(optimizer)


def of(optimizer: Optimizer) -> list[Link]:
    return vars(optimizer).get(_ATTRIBUTE, [])


def to(algorithm: Masking) -> list[Link]:
    return [link for link in _known if link.algorithm is algorithm and link in of(link.optimizer)]


def exists(algorithm: Masking, optimizer: Optimizer) -> bool:
    return any(link.algorithm is algorithm for link in of(optimizer))
