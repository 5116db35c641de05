"""The operations that workers perform together."""

from __future__ import annotations

import abc
import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.transport import NOTE_BYTES, Transport
from nano_accel.errors import DivergenceError
from nano_accel.system import aliases, torch_private, usercode
from nano_accel.system.patching import patched

_INLINE_BYTES = NOTE_BYTES - 1024
_ASKING = "asking for rows of a split table"


class Group(abc.ABC):
    """The workers of one call.

    Every operation states its purpose. If the purposes differ, all the workers raise
    `DivergenceError` in the same round, so none waits for an operation that will never come.
    """

    name: str

    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.reset()

    def reset(self) -> None:
        self.transport.reset()
        # Answers `ask`, given each worker's question or None. It may make exchanges.
        self.answer: Callable[[list[Any]], Any] | None = None
        self._act_together()

    def regroup(self) -> bool:
        """Brings the workers together after the function, however it ended. False after a death.

        The passes can then make exchanges as they undo themselves, and Ctrl-C can't cut those.
        """
        self.transport.shields += 1
        self._act_together()
        return self.transport.regroup()

    def _act_together(self) -> None:
        # Inside `local()`: this worker acts alone.
        self.alone = False
        # Runs once, before the next operation.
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

    def barrier(self, purpose: str, note: Any = None) -> list[Any]:
        """One round. Gives every worker's note, which must pickle to a few kilobytes."""
        self._begin()
        while True:
            slot = None if self.answer is None else self.transport.slots(torch.uint8)[self.rank]
            swapped = self._swap((purpose, note))
            purposes, notes = zip(*swapped, strict=True)
            if slot is None or _ASKING not in purposes:
                break
            kept = slot.clone()  # what this worker has laid out for its own round
            self._answer(swapped)
            slot.copy_(kept)
        if len(set(purposes)) > 1:
            places = self._swap(usercode.current_line()[-500:])
            raise DivergenceError(_parted(purposes, places))
        return list(notes)

    def ask(self, question: Any) -> Any:
        """One round that the others need not expect: they answer, and go on with their own."""
        return self._answer(self._swap((_ASKING, question)))

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]:
        """Every worker's `value`, of any size, by rank."""
        data = pickle.dumps(value)
        notes = self.barrier(purpose, data if len(data) <= _INLINE_BYTES else len(data))
        if not all(isinstance(note, bytes) for note in notes):
            lengths = [note if isinstance(note, int) else len(note) for note in notes]
            notes = [bytearray(length) for length in lengths]
            notes[self.rank][:] = data
            self.all_gather([torch.frombuffer(note, dtype=torch.uint8) for note in notes], purpose)
        with torch_private.unpickling():
            return [pickle.loads(note) for note in notes]

    def broadcast_object(self, value: Any, purpose: str) -> Any:
        """Worker 0's `value`."""
        sent = self.all_gather_object(value if self.rank == 0 else None, purpose)[0]
        return value if self.rank == 0 else sent

    def broadcast(self, tensors: Sequence[Tensor], purpose: str) -> None:
        """Overwrites `tensors` with worker 0's."""
        for tensor in tensors:
            flat = tensor.detach().reshape(-1)
            self.all_gather([flat, *[flat[:0]] * (self.size - 1)], purpose)
            tensor.data.copy_(flat.view(tensor.shape))

    def all_gather(self, parts: Sequence[Tensor], purpose: str) -> None:
        """Given one contiguous tensor for each rank, fills each with what its owner has in it."""
        self._begin()
        self._all_gather([part.detach().view(-1) for part in parts], purpose)

    def all_reduce(self, tensors: Sequence[Tensor], purpose: str, scale: float = 1.0) -> None:
        """Replaces each tensor by `scale` times its sum over the workers, bit for bit alike."""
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

    def _agree(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """A round whose purpose includes the amount of data, which must match too."""
        self.barrier(f"{purpose} ({sum(map(Tensor.numel, tensors))} of {tensors[0].dtype})")

    def _begin(self) -> None:
        action, self.before_next = self.before_next, None
        if action is not None:
            action()

    def _answer(self, swapped: list[Any]) -> Any:
        assert self.answer is not None
        questions = [note if purpose == _ASKING else None for purpose, note in swapped]
        rounds, waiting, self.before_next = self.transport.rounds, self.before_next, None
        try:
            result = self.answer(questions)
            if None in questions and (self.transport.rounds - rounds) % 2 == 0:
                self._swap(None)  # so that the round comes again in the same half of the transport
            return result
        finally:
            self.before_next = waiting

    def _swap(self, note: Any) -> list[Any]:
        return [pickle.loads(data) for data in self.transport.barrier(pickle.dumps(note))]


def _parted(purposes: Sequence[str], places: Sequence[str]) -> str:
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
