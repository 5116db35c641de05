"""The places where passes attach to an unchanged loop: model calls, backward, steps, loaders."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.hooks import backward, calls, loaders, seats, steps
from nano_accel.hooks.chain import Chain, Order


class Plans(Protocol):
    """Is asked about each outermost module call, and may run the whole step."""

    @property
    def step(self) -> object:
        """The one that is running by a plan, or None."""

    def takes(self, module: nn.Module, args: calls.Args, kwargs: calls.Kwargs) -> bool: ...

    def zeroed(self, optimizer: Optimizer) -> None: ...

    def passes_unseen(self) -> None:
        """Tensors are about to go to code that no mode sees, such as a custom function."""

    def leave(self, reason: str = ...) -> None: ...

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None: ...


class Hooks:
    """One thread's chains. Passes add their wrappers before the thread takes its seat."""

    def __init__(self) -> None:
        self.calls = calls.Calls(self)
        self.backward: Chain[backward.Wrapper] = Chain()
        self.steps = steps.Steps()
        self.loaders: Chain[loaders.Wrapper] = Chain()
        self.backward.add(Order.RECOMPUTED_CALLS, self.calls.in_backward)
        # Is told of a model before its first call, and of each optimizer's step and loader's epoch.
        self.on_use: Callable[[Any], None] = lambda _: None
        # The call that threads started from this one follow, and whether this one follows it too.
        self.leader: seats.Leader | None = None
        self.follows = False
        # Calls a function, and counts its time for a part of the step: timed(part, function, ...).
        self.timed: Callable[..., Any] | None = None
        # Set where gradients are clipped by our kernels, and told each time.
        self.on_clip: Callable[[], None] | None = None
        # The coarse arithmetics that operators may offer for float32 tensors.
        self.arithmetics: tuple[str, ...] = ()
        # Computes every deferred tensor of this thread.
        self.settle: Callable[[], None] = lambda: None
        # Makes sure that `settle` is called before compiled code too.
        self.update_barriers: Callable[[], None] = lambda: None
        self.plans: Plans | None = None
        # While a model's call is recorded, what records its checkpointed functions.
        self.recomputation: Any = None
        # The running call that made these.
        self.owner: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for place in (calls, backward, steps, loaders):
                stack.enter_context(place.patch.held())
            stack.push(self.steps.close)
            stack.enter_context(seats.taken(self))
            yield
