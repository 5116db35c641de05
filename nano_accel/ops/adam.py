"""Our own float32 step for Adam and AdamW."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.system import aliases, native_library, torch_private

_OPTIONS = "amsgrad", "maximize", "differentiable", "capturable"

# A parameter, its gradient, `exp_avg`, `exp_avg_sq` and its step count.
Row = tuple[Tensor, ...]

# By the address of the gradient, for the length of a step.
_declared: dict[int, IdleRows] = {}
# By the id of the parameter, likewise.
_masks: dict[int, Tensor] = {}


def step_group(optimizer: Optimizer, group: dict[str, Any], gather: Callable[..., Any]) -> bool:
    """False if it leaves the group to PyTorch. `gather` is what makes the optimizer's state."""
    weights = [parameter for parameter in group["params"] if parameter.grad is not None]
    state = optimizer.state
    if not has_usual_options(group) or getattr(optimizer, "found_inf", None) is not None:
        return False
    if not all(map(state.get, weights)):
        gather(optimizer, {**group}, *([] for _ in range(6)))
    rows: list[Row] = []
    for weight in weights:
        own = state[weight]
        rows.append(row := (weight, weight.grad, own["exp_avg"], own["exp_avg_sq"], own["step"]))
        if not _fits(*row):
            return False
    # With shared memory, as for a parameter that is listed twice, threads would step it at once.
    if aliases.overlap(weights):
        return False
    idle = [_take(*row[1:4]) for row in rows] if _declared else []
    masks = [_take_mask(weight) for weight in weights] if _masks else []
    step(rows, group, idle, masks)
    if not group.get("fused"):  # PyTorch's fused step bumps no version
        torch.autograd.graph.increment_version([t for row in rows for t in (row[0], *row[2:4])])
    for known, stepped in zip(idle, rows, strict=False):
        if known:
            known.stepped(*stepped[2:4])
    return True


def step(
    rows: list[Row],
    settings: dict[str, Any],
    idle: Sequence[IdleRows | None] = (),
    masks: Sequence[Tensor | None] = (),
) -> None:
    """It advances the step counts too. Where a mask is false, weights and moments end as 0."""
    table = _table(rows, idle, masks)
    native_library.call("adam_step", table, len(rows), _options(settings))


def offer_mask(parameter: Tensor, mask: Tensor) -> None:
    """Lets the coming step skip what is pruned. Call `withdraw_mask` after it."""
    _masks[id(parameter)] = mask


def withdraw_mask(parameter: Tensor) -> bool:
    """Whether our kernel has used the offered mask, and so has left every pruned value 0."""
    return _masks.pop(id(parameter), None) is None


def _take_mask(weight: Tensor) -> Tensor | None:
    mask = _masks.get(id(weight))
    if mask is None or mask.dtype is not torch.bool or not mask.is_cpu:
        return None
    is_alike = (mask.shape, mask.stride()) == (weight.shape, weight.stride())
    return _masks.pop(id(weight)) if is_alike else None


def has_usual_options(settings: dict[str, Any]) -> bool:
    numbers = settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"]
    return not any(map(settings.get, _OPTIONS)) and not any(isinstance(n, Tensor) for n in numbers)


def _options(settings: dict[str, Any]) -> tuple[Any, ...]:
    """As `AdamOptions` in csrc/api/optim.h."""
    numbers = settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"]
    return *map(float, numbers), bool(settings["decoupled_weight_decay"])


def _fits(weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, count: Any) -> bool:
    is_count = type(count) is Tensor and count.dtype is torch.float32 and count.is_cpu
    if not is_count or weight.dtype is not torch.float32:
        return False
    return all(is_like(tensor, weight) for tensor in (weight, grad, exp_avg, exp_avg_sq))


def is_like(tensor: Any, parameter: Tensor) -> bool:
    """Fused kernels walk raw memory, and are silently wrong if the layouts differ."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.dtype != parameter.dtype or tensor.shape != parameter.shape or not tensor.is_cpu:
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    return tensor.is_contiguous(memory_format=torch.channels_last)


class Shard:
    """One of `count` equal parts of a parameter group's step, as in ZeRO-1.

    The weights that change pass from shard to shard in buffers.
    """

    def __init__(self, settings: dict[str, Any], rows: list[Row], index: int, count: int) -> None:
        self._table, self._rows = _table(rows), len(rows)
        self._progress = array.array("i", [0, 0] * torch.get_num_threads())
        self._given = _options(settings), index, count
        torch_private.foreach.add_([row[-1] for row in rows], 1)

    def step(self, buffer: Tensor) -> bool:
        """Goes on until `buffer` is full of new weights. True once the shard is done."""
        given = self._table, self._rows, *self._given, self._progress
        native_library.call("adam_step_shard", *given, buffer, buffer.nbytes)
        return min(self._progress[::2]) == self._rows

    def receive(self, buffer: Tensor) -> None:
        """Takes in the weights that another shard's `step` has put there."""
        native_library.call("adam_receive_shard", self._table, buffer, buffer.nbytes)


def _table(
    rows: Iterable[Row], idle: Iterable[IdleRows | None] = (), masks: Iterable[Tensor | None] = ()
) -> array.array[int]:
    """An array of csrc/api/optim.h's `AdamTensors`."""
    table = array.array("q")
    for row, known, mask in itertools.zip_longest(rows, idle, masks):
        flags = known.flags.data_ptr() if known else 0
        kept = 0 if mask is None else mask.data_ptr()
        table.extend((*map(Tensor.data_ptr, row), row[0].numel(), flags, kept))
    return table


class IdleRows:
    """Remembers between steps where a table's moments are zero, so that they aren't read.

    Our Adam flags each block of values that it finds idle, and trusts the flag from then on.
    So only an owner that sees every write to the moments, through `.data` too, may keep one.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        # Without the library nothing reads the flags, so any size does.
        self._block = native_library.call("adam_block_size") if native_library.loaded() else 1 << 16
        blocks = math.ceil(rows * width / self._block)
        self.flags = torch.zeros(blocks, dtype=torch.uint8, device="cpu")
        # The moments as our last step left them, and what this step's tensors must be.
        self._left: list[tuple[int, int]] = []
        self._expected: list[tuple[int, int]] = []

    def forget(self) -> None:
        self._left = []

    @contextlib.contextmanager
    def declared(self, gradient: Tensor, rows: list[Tensor]) -> Iterator[None]:
        """Around a step whose gradient is zero but for `rows`."""
        for each in rows:
            starts = each * self._width
            for offset in {*range(0, self._width, self._block), self._width - 1}:
                self.flags.index_fill_(0, (starts + offset) // self._block, 0)
        self._expected, self._left = [*_seal(gradient), *self._left], []
        _declared[gradient.data_ptr()] = self
        try:
            yield
        finally:
            _declared.pop(gradient.data_ptr(), None)

    def stepped(self, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        self._left = _seal(exp_avg, exp_avg_sq)


def _take(gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> IdleRows | None:
    """What was declared for this step. It has no flag set if anything has changed since."""
    idle = _declared.pop(gradient.data_ptr(), None) if _declared else None
    if idle is not None and idle._expected != _seal(gradient, exp_avg, exp_avg_sq):
        idle.flags.zero_()
    return idle


def _seal(*tensors: Tensor) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), torch_private.version(tensor)) for tensor in tensors]
