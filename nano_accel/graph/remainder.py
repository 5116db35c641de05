"""The rows that were skipped in values that Python holds. If one is read, they are filled in."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from nano_accel.graph import deferred, effects
from nano_accel.graph.run import Run
from nano_accel.graph.thread_state import ThreadState
from nano_accel.graph.walk import Host
from nano_accel.system import copy_on_write, exposure


def lendable(inputs: Mapping[int, Tensor]) -> set[int]:
    """The weights that need no copy until a write to them is seen.

    Ask before the graph runs, since its views of a weight can't be told from the user's.
    """
    return {
        number
        for number, x in inputs.items()
        if type(x) is nn.Parameter and copy_on_write.is_large(x)
        if not (exposure.has_aliases(x) or exposure.is_exposed(x) or x.is_shared())
    }


class Remainder:
    """It has the inputs as they were, so a later step of the optimizer changes nothing.

    The values keep their place in autograd's graph, whose saved tensors are filled in too.
    """

    def __init__(
        self,
        run: Run,
        inputs: Mapping[int, Tensor],
        lent: Collection[int],
        host: Host,
        on_read: Callable[[], None],
    ) -> None:
        self._rows, self._on_read = [*run.rows.values()], on_read
        # By their addresses: the weights whose memory it still shares, each with its own tensor.
        self._lent: dict[int | None, tuple[Tensor, Tensor]] = {}
        copies = {}
        for node in run.plan.inputs:
            x = inputs[node.number]
            if node.number in lent:
                # Copy-on-write guards against a write that is not seen, as in another thread.
                own = copy_on_write.shared(x.detach(), Tensor.detach)
                self._lent[effects.address(x)] = x, own
            else:
                own = copy_on_write.copy_of(x).detach() if node.is_held else x
            copies[node.number] = own
        self._filling: Run | None = Run(run.plan, copies, host, None, run.gaps)
        self._gaps, self._replays, self._state = run.gaps, run.replays, ThreadState()
        self._outputs: list[weakref.ref[Tensor]] = []
        self._lock = threading.RLock()

    @property
    def is_unresolved(self) -> bool:
        return bool(self._outputs)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight, _ in self._lent.values()]

    def adopt(self, placeholder: Tensor, value: Tensor) -> None:
        if own := deferred.pending(placeholder):
            own.source, own.value = self, value
            self._outputs.append(own.tensor)

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        """Takes its copy first, so that the weight keeps its address."""
        for address in map(effects.address, tensors if self._lent else ()):
            if pair := self._lent.pop(address, None):
                with self._state.restored():
                    pair[1].data = pair[1].clone()

    def resolve(self) -> None:
        with self._lock, self._state.restored(), torch.no_grad():
            if self._filling is not None:
                for replay in filter(None, (each() for each in self._replays)):
                    self._gaps |= replay.gaps()
                self._filling.finish()
                for rows in self._rows:
                    rows.is_outdated = True
                self._filling, self._lent = None, {}
                self._on_read()
            for reference in self._outputs:
                if own := deferred.pending(placeholder := reference()):
                    deferred.fill(placeholder, own.value)  # type: ignore[arg-type]
            self._outputs = []
