"""Which of an optimizer's state is masked, and when it stays masked by itself."""

from __future__ import annotations

import weakref

from torch import Tensor, optim

from nano_accel.optim import Lamb, Lion
from nano_accel.system import torch_private

# A step size of 0 never grows again. A factor has the shape of a weight with one row or column.
_DENSE = {optim.Rprop: ("step_size",), optim.Adafactor: ("row_var", "col_var")}
# Where the weight, the gradient and the state are 0, a step of these leaves the state at 0.
# A subclass may do anything. Adamax is not here since it adds `eps` to its state.
KEEP_ZEROS = frozenset(
    {optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop}
    | {optim.Adagrad, optim.Adadelta, Lion, Lamb}
)


def maskable(optimizer: optim.Optimizer, parameter: Tensor) -> list[Tensor]:
    state = optimizer.state.get(parameter, {})
    if hasattr(optimizer, "state_names_to_sparsify"):
        names = set(optimizer.state_names_to_sparsify())
    else:
        names = set(state).difference(*(v for k, v in _DENSE.items() if isinstance(optimizer, k)))
    return [
        value
        for name, value in state.items()
        if name in names and name != "step" and isinstance(value, Tensor)
        if value.shape == parameter.shape and not value.is_sparse
        if not getattr(value, "requires_dense", False)
    ]


class Seal:
    """Tells whether tensors have been replaced or written to since it was made."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._versions = [*map(weakref.ref, tensors)], _versions(tensors)

    def is_on(self, tensors: list[Tensor]) -> bool:
        return [id(each()) for each in self._tensors] == [*map(id, tensors)]

    def is_unbroken(self, tensors: list[Tensor]) -> bool:
        return self.is_on(tensors) and self._versions == _versions(tensors)


def _versions(tensors: list[Tensor]) -> list[int | None]:
    """ZeRO-1's pooled state is a subclass until its first use, and asking would be one."""
    return [torch_private.version(each) if type(each) is Tensor else None for each in tensors]
