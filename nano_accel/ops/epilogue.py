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

    def result_for(self, product: Tensor) -> Forward | None:
        """None if it has not run on that one, as when another kernel has made it."""
        address = torch_private.storage_address
        return self._last[1] if self._last and address(self._last[0]) == address(product) else None
