"""What the caller and a worker of split mode send each other.

The caller sends `(function, args)`, and the worker calls `function(worker, *args)`. It answers
`Done` or `Failed`, after any number of `Gather`s.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import select
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.comm.heap import Block
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.split.operation import Operation
from nano_accel.distributed.split.rules import RULES
from nano_accel.distributed.split.stage import Stage
from nano_accel.system import torch_private

# A whole tensor in shared memory, or else a worker's own rows of it.
Parcel = Block | Tensor

# Some of torch's functions can't be pickled by their names.
_FUNCTIONS = [*RULES]
_NUMBERS = {function: number for number, function in enumerate(_FUNCTIONS)}
_SPIN_SECONDS = 0.003


class Gather(NamedTuple):
    purpose: str
    value: Any


class Done(NamedTuple):
    result: Any
    # As in the report.
    failed: dict[str, str]


class Failed(NamedTuple):
    cause: str


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Operation and value.function in _NUMBERS:
            return _operation, (vars(value) | {"function": _NUMBERS[value.function]},)
        return NotImplemented


def _operation(fields: dict[str, Any]) -> Operation:
    return Operation(**fields | {"function": _FUNCTIONS[fields["function"]]})


def pickled(stage: Stage) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(stage)
    return file.getvalue()


def portable(tensor: Tensor) -> Tensor:
    """A view would be pickled with all the memory behind it."""
    with torch.inference_mode(False):
        return tensor.detach().clone()


def receive(channel: Channel, spins: bool) -> Any:
    """Waking a process takes longer than most waits do."""
    poll, until = select.poll(), time.monotonic() + _SPIN_SECONDS * spins
    with contextlib.suppress(ValueError):  # it is closed, which reading will show
        poll.register(channel.end, select.POLLIN)
    while time.monotonic() < until and not poll.poll(0):
        pass
    with torch_private.unpickling():
        return channel.receive()
