"""The process group and its collectives: all-reduce, all-gather, broadcast and barrier."""

from __future__ import annotations

import abc
import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.transport import PAYLOAD_BYTES, Transport
from nano_accel.errors import DivergenceError
from nano_accel.system import aliases, torch_private, usercode
from nano_accel.system.patching import patched

_INLINE_BYTES = PAYLOAD_BYTES - 1024
_ASKING = "asking for rows of a split table"


class Group(abc.ABC):
    """The ranks of one call, like a `ProcessGroup` of torch.distributed.

    Every collective states its purpose. If the purposes differ, all the ranks raise
    `DivergenceError` in the same round, so none waits for a collective that will never come.
    """

    name: str

    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.reset()

    def reset(self) -> None:
        self.transport.reset()
        # Answers `ask`, given each rank's question or None. It may run collectives.
        self.answer: Callable[[list[Any]], Any] | None = None
        self._act_together()

    def regroup(self) -> bool:
        """Resynchronises the ranks after the function, however it ended. False after a death.

        The passes can then run collectives as they undo themselves, and Ctrl-C can't cut those.
        """
        self.transport.shields += 1
        self._act_together()
        return self.transport.regroup()

    def _act_together(self) -> None:
        # Inside `local()`: this rank acts alone.
        self.alone = False
        # Runs once, before the next collective.
        self.before_next: Callable[[], object] | None = None

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        with patched(self, "alone", True):
            yield

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Ctrl-C and requests to stop wait until the block has ended."""
        self.transport.shields += 1
        try:
            yield
        finally:
            self.transport.shields -= 1

    def barrier(self, purpose: str, payload: Any = None) -> list[Any]:
        """Waits for all the ranks, and all-gathers a payload that pickles to a few kilobytes."""
        self._begin()
        while True:
            slot = None if self.answer is None else self.transport.slots(torch.uint8)[self.rank]
            gathered = self._gather_payloads((purpose, payload))
            purposes, payloads = zip(*gathered, strict=True)
            if slot is None or _ASKING not in purposes:
                break
            kept = slot.clone()  # what this rank has staged for its own collective
            self._answer(gathered)
            slot.copy_(kept)
        if len(set(purposes)) > 1:
            places = self._gather_payloads(usercode.current_line()[-500:])
            raise DivergenceError(_divergence_message(purposes, places))
        return list(payloads)

    def ask(self, question: Any) -> Any:
        """A request that the other ranks need not expect: they serve it at their next barrier."""
        return self._answer(self._gather_payloads((_ASKING, question)))

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]:
        """Every rank's `value`, of any size, in rank order."""
        data = pickle.dumps(value)
        payloads = self.barrier(purpose, data if len(data) <= _INLINE_BYTES else len(data))
        if not all(isinstance(payload, bytes) for payload in payloads):
            lengths = [
                payload if isinstance(payload, int) else len(payload) for payload in payloads
            ]
            payloads = [bytearray(length) for length in lengths]
            payloads[self.rank][:] = data
            self.all_gather(
                [torch.frombuffer(payload, dtype=torch.uint8) for payload in payloads], purpose
            )
        with torch_private.unpickling():
            return [pickle.loads(payload) for payload in payloads]

    def broadcast_object(self, value: Any, purpose: str) -> Any:
        """Rank 0's `value`."""
        sent = self.all_gather_object(value if self.rank == 0 else None, purpose)[0]
        return value if self.rank == 0 else sent

    def broadcast(self, tensors: Sequence[Tensor], purpose: str) -> None:
        """Overwrites `tensors` with rank 0's."""
        for tensor in tensors:
            flat = tensor.detach().reshape(-1)
            self.all_gather([flat, *[flat[:0]] * (self.size - 1)], purpose)
            tensor.data.copy_(flat.view(tensor.shape))

    def all_gather(self, parts: Sequence[Tensor], purpose: str) -> None:
        """In place: `parts` has a contiguous tensor for each rank, and gets that rank's data."""
        self._begin()
        self._all_gather([part.detach().view(-1) for part in parts], purpose)

    def all_reduce(self, tensors: Sequence[Tensor], purpose: str, scale: float = 1.0) -> None:
        """Replaces each tensor by `scale` times its sum over the ranks, bitwise equal on all."""
        self._begin()
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            chosen = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            dense = [tensor.contiguous() for tensor in chosen]
            scales_first = dtype is torch.float16  # its sum may overflow where its mean does not
            if scales_first:
                dense = [tensor * scale for tensor in dense]
            with aliases.apart([tensor.view(-1) for tensor in dense]) as flat:
                self._all_reduce(flat, purpose, 1 if scales_first else scale)
            for tensor, result in zip(chosen, dense, strict=True):
                if result is not tensor:
                    tensor.copy_(result)

    @abc.abstractmethod
    def _all_gather(self, parts: list[Tensor], purpose: str) -> None:
        """`all_gather`, for flat tensors."""

    @abc.abstractmethod
    def _all_reduce(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        """`all_reduce`, for flat tensors of one dtype that share no memory."""

    def _check_sizes(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """A barrier that also checks that the ranks have the same element count and dtype."""
        self.barrier(f"{purpose} ({sum(map(Tensor.numel, tensors))} of {tensors[0].dtype})")

    def _begin(self) -> None:
        action, self.before_next = self.before_next, None
        if action is not None:
            action()

    def _answer(self, gathered: list[Any]) -> Any:
        assert self.answer is not None
        questions = [payload if purpose == _ASKING else None for purpose, payload in gathered]
        rounds, waiting, self.before_next = self.transport.rounds, self.before_next, None
        try:
            result = self.answer(questions)
            if None in questions and (self.transport.rounds - rounds) % 2 == 0:
                # An empty round, so that the repeated one uses the same half of the slots.
                self._gather_payloads(None)
            return result
        finally:
            self.before_next = waiting

    def _gather_payloads(self, payload: Any) -> list[Any]:
        return [pickle.loads(data) for data in self.transport.barrier(pickle.dumps(payload))]


def _divergence_message(purposes: Sequence[str], places: Sequence[str]) -> str:
    doing = (
        f"  worker {rank}: {purpose}{f', at {place}' if place else ''}"
        for rank, (purpose, place) in enumerate(zip(purposes, places, strict=True))
    )
    return "\n".join(
        [
            "The workers have taken different paths:",
            *doing,
            "Every worker must make the same model calls and read the same loaders. For work that "
            "only one does, such as `if is_main(): evaluate(model)`, add "
            "`with nano_accel.local():`.",
        ]
    )
