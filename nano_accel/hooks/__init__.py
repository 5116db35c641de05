"""The places where passes attach to an unchanged loop: model calls, backward, steps, loaders."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn

from nano_accel.hooks import backward, loaders, steps
from nano_accel.hooks.calls import Calls
from nano_accel.hooks.chain import Chain, Order


class Hooks:
    """Passes add wrappers to these chains before `installed` is entered."""

    def __init__(self) -> None:
        self.calls = Calls()
        self.backward: Chain[backward.Wrapper] = Chain()
        self.steps: Chain[steps.Wrapper] = Chain()
        self.loaders: Chain[loaders.Wrapper] = Chain()

    @contextlib.contextmanager
    def installed(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        if self.calls.models:
            self.backward.add(Order.RECOMPUTED_CALLS, self.calls.in_backward)
        with (
            self.calls.installed(modules),
            backward.wrapped(self.backward),
            steps.wrapped(self.steps),
            loaders.wrapped(self.loaders),
        ):
            yield
