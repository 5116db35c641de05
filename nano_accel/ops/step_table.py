"""A parameter group's tensors, as the table that our optimizers' kernels take.

Checking each tensor in Python would take longer than a small model's whole step. So a group is
checked once, and after that one native call confirms that its tensors are still of those kinds.
"""

from __future__ import annotations

import array
import dataclasses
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
_address = Tensor.data_ptr
_FLAGS = "amsgrad", "centered", "maximize", "differentiable", "capturable"


class Table(NamedTuple):
    words: array.array[int]
    # For each word that points to a tensor, that tensor of every row.
    columns: dict[int, list[Tensor]]

    @property
    def rows(self) -> int:
        return len(self.words) // WORDS

    def count_writes(self, group: Group) -> None:
        """As the plain step does, so that a backward through stale weights raises."""
        if not group.get("fused"):  # PyTorch's fused step bumps no version
            written = [own for word, own in self.columns.items() if word != GRAD]
            torch.autograd.graph.increment_version(sum(written, []))


@dataclasses.dataclass
class _Checked:
    """It holds no tensor, and is true of any group that passes `are_alike`."""

    words: tuple[int, ...]
    are_alike: Callable[..., bool]
    # A table with only the counts filled in.
    blank: array.array[int]
    # Those of the weights, which are known not to overlap.
    addresses: array.array[int] | None = None


_checked: dict[int, _Checked] = {}


def of_group(optimizer: Optimizer, group: Group, names: dict[int, str]) -> Table | None:
    """`names` has each word's key in the state. None if one is missing, or a tensor is unusual."""
    weights = [each for each in group["params"] if each.grad is not None]
    columns = {PARAM: weights, GRAD: [each.grad for each in weights]}
    try:
        states = [*map(optimizer.state.get, weights)] if names else []
        for word, name in names.items():
            columns[word] = [state[name] for state in states]  # type: ignore[index]
    except (KeyError, TypeError):
        return None
    tensors, known = sum(columns.values(), []), _checked.get(id(group))
    is_known = known is not None and (known.words, len(known.blank)) == (
        (*columns,),
        WORDS * len(weights),
    )
    if known is None or not is_known or not known.are_alike(*tensors):
        if not weights or not _fit(columns):
            return None
        if len(_checked) > _MOST_GROUPS:
            _checked.clear()
        known = _Checked((*columns,), torch_private.guard_for(tensors), _blank(weights))
        _checked[id(group)] = known
    table = _filled(known.blank[:], columns)
    if (addresses := table.words[PARAM::WORDS]) != known.addresses:
        # Threads would step shared memory at once, as for a parameter that is listed twice.
        if aliases.overlap(weights):
            return None
        known.addresses = addresses
    return table


def of_rows(rows: Sequence[Sequence[Tensor]]) -> Table:
    """Each row has the first words' tensors, which are known to fit."""
    columns = dict(enumerate(map(list, zip(*rows, strict=True))))
    return _filled(_blank(columns.get(PARAM, [])), columns)


def _blank(weights: list[Tensor]) -> array.array[int]:
    words = array.array("q", [0]) * (WORDS * len(weights))
    words[COUNT::WORDS] = array.array("q", map(Tensor.numel, weights))
    return words


def _filled(words: array.array[int], columns: dict[int, list[Tensor]]) -> Table:
    for word, tensors in columns.items():
        words[word::WORDS] = array.array("q", map(_address, tensors))
    return Table(words, columns)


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
