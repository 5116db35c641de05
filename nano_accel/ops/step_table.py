"""A parameter group's tensors, as the table that our optimizers' kernels take.

Checking each tensor in Python would take longer than a small model's whole step. So a group is
checked once, and after that one native call confirms that its tensors are still of those kinds.
"""

from __future__ import annotations

import array
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.system import aliases, torch_private

Group = dict[str, Any]

# The words of `StepTensors` in csrc/api/optim.h.
PARAM, GRAD, EXP_AVG, EXP_AVG_SQ, STEP, COUNT, IDLE_FLAGS, MASK = range(WORDS := 8)
_MOST_GROUPS = 4096
_NUMBERS = {bool, int, float}
_address, _grad = Tensor.data_ptr, operator.attrgetter("grad")
_FLAGS = "amsgrad", "centered", "maximize", "differentiable", "capturable"


class Table(NamedTuple):
    words: array.array[int]
    rows: int
    # Column by column: the gradients, the weights, and each kind of state.
    tensors: list[Tensor]

    def column(self, number: int) -> list[Tensor]:
        return self.tensors[number * self.rows : (number + 1) * self.rows]

    def count_writes(self, group: Group) -> None:
        """As the plain step does, so that a backward through stale weights raises."""
        if not group.get("fused"):  # PyTorch's fused step bumps no version
            torch_private.increment_versions(self.tensors[self.rows :])


@dataclasses.dataclass(slots=True)
class _Checked:
    """It holds no tensor, and is true of any group that passes `are_alike`."""

    names: dict[int, str]
    count: int
    are_alike: Callable[..., bool]
    # The last step's table, and the addresses in it.
    words: array.array[int]
    addresses: list[int]


_checked: dict[int, _Checked] = {}


def of_group(optimizer: Optimizer, group: Group, names: dict[int, str]) -> Table | None:
    """`names` has each word's key in the state. None if one is missing, or a tensor is unusual."""
    weights = [each for each in group["params"] if each.grad is not None]
    tensors, rows = [*map(_grad, weights), *weights], len(weights)
    try:
        states = [*map(optimizer.state.get, weights)] if names else []
        tensors += [state[name] for name in names.values() for state in states]  # type: ignore[index]
    except (KeyError, TypeError):
        return None
    known = _checked.get(id(group))
    is_known = known is not None and known.count == len(tensors) and known.names == names
    if known is None or not (is_known and known.are_alike(*tensors)):
        table = Table(_blank(weights), rows, tensors)
        if not weights or not _fit(
            {n: table.column(k) for k, n in enumerate((GRAD, PARAM, *names))}
        ):
            return None
        if len(_checked) > _MOST_GROUPS:
            _checked.clear()
        known = _Checked(names, len(tensors), torch_private.guard_for(tensors), table.words, [])
        _checked[id(group)] = known
    if (addresses := [*map(_address, tensors)]) != known.addresses:
        # Threads would step shared memory at once, as for a parameter that is listed twice.
        if addresses[rows : 2 * rows] != known.addresses[rows : 2 * rows] and aliases.overlap(
            weights
        ):
            return None
        # The gradients are usually all that has moved.
        words = (GRAD,) if addresses[rows:] == known.addresses[rows:] else (GRAD, PARAM, *names)
        _fill(known.words, words, addresses)
        known.addresses = addresses
    return Table(known.words, rows, tensors)


def of_rows(rows: Sequence[Sequence[Tensor]]) -> Table:
    """Each row has the first words' tensors, which are known to fit."""
    words, order = _blank([row[PARAM] for row in rows]), (GRAD, PARAM, EXP_AVG, EXP_AVG_SQ, STEP)
    tensors = [row[word] for word in order for row in rows]
    _fill(words, order, [*map(_address, tensors)])
    return Table(words, len(rows), tensors)


def _blank(weights: list[Tensor]) -> array.array[int]:
    words = array.array("q", [0]) * (WORDS * len(weights))
    words[COUNT::WORDS] = array.array("q", map(Tensor.numel, weights))
    return words


def _fill(words: array.array[int], order: Sequence[int], addresses: list[int]) -> None:
    rows = len(words) // WORDS
    for column, word in enumerate(order):
        words[word::WORDS] = array.array("q", addresses[column * rows : (column + 1) * rows])


def _fit(columns: dict[int, list[Any]]) -> bool:
    weights = columns[PARAM]
    return all(each.dtype is torch.float32 for each in weights) and all(
        all(map(_is_count, own) if word == STEP else map(is_like, own, weights))
        for word, own in columns.items()
    )


def _is_count(step: Any) -> bool:
    return (
        type(step) is Tensor and step.dtype is torch.float32 and step.is_cpu and step.numel() == 1
    )


def is_like(tensor: Any, parameter: Tensor) -> bool:
    """Fused kernels walk raw memory, and are silently wrong if the layouts differ."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.dtype != parameter.dtype or tensor.shape != parameter.shape or not tensor.is_cpu:
        return False
    if tensor.is_neg() or tensor.is_inference():
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    return tensor.is_contiguous(memory_format=torch.channels_last)


def are_usual(group: Group, options: Sequence[Any]) -> bool:
    """Whether none of its options is a tensor, and no flag asks for another kind of step."""
    are_numbers = {*map(type, options)} <= _NUMBERS or not any(map(torch.is_tensor, options))
    return are_numbers and not any(map(group.get, _FLAGS))
