"""The pointwise pass that follows a product, which our GEMM runs on each block of its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nano_accel.ops import program
from nano_accel.ops.fusion import Forward
from nano_accel.ops.pointwise import Pointwise
from nano_accel.ops.rows import LiveRows
from nano_accel.system import torch_private


class Epilogue:
    """For one call of `kernel`. The product is its operand at `place`, and `others` the rest.

    Autograd knows nothing of this. The pass still takes its turn, and finds its result ready.
    """

    def __init__(
        self, kernel: Pointwise, place: int, others: Mapping[int, Tensor], rows: LiveRows | None
    ) -> None:
        self._kernel, self._place, self._others, self._rows = kernel, place, others, rows
        self._last: tuple[Tensor, Forward] | None = None

    def run_with(self, product: Tensor, compute: Callable[[Any], object]) -> None:
        """`compute` takes a `ProgramCall`. It runs that, and fills the contiguous `product`."""
        shape, self._last = self._kernel.shape, None
        slots = {slot: program.read(each) for slot, each in self._others.items()}
        slots[self._place] = program.read(product.view(shape))
        forward, call = self._kernel.prepared(slots, self._rows)
        compute(call)
        self._last = product, forward

    def run_after(self, product: Tensor) -> None:
        """As a pass of its own, unless it has run already."""
        if self.result_for(product) is None:
            operands = {**self._others, self._place: product.detach().reshape(self._kernel.shape)}
            given = [operands[slot] for slot in range(len(operands))]
            self._last = operands[self._place], self._kernel.forward(given, self._rows, True)

    def result_for(self, product: Tensor) -> Forward | None:
        """None if it last ran on another, as it does in tuning."""
        address = torch_private.storage_address
        return self._last[1] if self._last and address(self._last[0]) == address(product) else None
