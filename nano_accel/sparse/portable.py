"""Lets a model be pickled although its algorithm holds a lambda."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Portable:
    """A user's function. Two are equal if they have the same code and close over equal values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import cloudpickle

        self.function = function
        # On the way to a worker it stays in the call's pickle, and so shares its variables.
        cloudpickle.Pickler.dispatch_table[Portable] = lambda own: (Portable, (own.function,))

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __deepcopy__(self, memo: Any) -> Portable:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Portable):
            return False
        try:
            return self.function is other.function or bool(self._parts() == other._parts())
        except (RuntimeError, ValueError):  # it closes over tensors or arrays
            return False

    def _parts(self) -> Any:
        function = self.function
        if not inspect.isfunction(function):
            return type(function), function.__reduce_ex__(2)[1:3]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return function.__code__, function.__defaults__, cells
