"""ATen's operators as nodes that our kernels run. Importing a module here registers its own."""

from nano_accel.ops.lowerings import (  # noqa: F401
    convolution,
    indexing,
    losses,
    movement,
    norms,
    pointwise,
    products,
    reductions,
)
from nano_accel.ops.lowerings.builder import LOWERINGS, Builder, lowered

__all__ = ["LOWERINGS", "Builder", "lowered"]
