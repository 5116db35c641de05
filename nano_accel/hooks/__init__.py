"""The places where passes attach to an unchanged loop: model calls, backward, steps, loaders."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn

from nano_accel.hooks import backward, loaders, steps
from nano_accel.hooks.calls import Calls


class Hooks:
    """Passes append to these lists before `installed` is entered. Earlier entries are outermost."""

    def __init__(self) -> None:
        self.calls = Calls()
        self.backward: list[backward.Wrapper] = []
        self.steps: list[steps.Wrapper] = []
        self.loaders: list[loaders.Wrapper] = []

    @contextlib.contextmanager
    def installed(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        guard = [self.calls.in_backward] if self.calls.wrappers else []
        with (
            self.calls.installed(modules),
            backward.wrapped([*self.backward, *guard]),
            steps.wrapped(self.steps),
            loaders.wrapped(self.loaders),
        ):
            yield
