"""Runs a model call that must leave no trace."""

from __future__ import annotations

import contextlib
import io
import logging
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import object_graph, pytree, torch_private, usercode
from nano_accel.system.rollback import Rollback
from nano_accel.system.snapshot import Names

_LONGEST_CONTAINER = 10_000
_LARGEST_ARRAY_BYTES = 1 << 20


class Surroundings:
    """Everything that a model call can reach: the model, its arguments and the globals it names."""

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        roots = [(type(module).__name__, module), ("its arguments", (args, kwargs))]
        found = list(object_graph.walk(roots, _is_worth_entering))
        objects = [node for _, node in found]
        self.tensors = [node for node in objects if isinstance(node, Tensor) and is_dense(node)]
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in self.tensors:
            self._by_storage.setdefault(_storage(tensor), []).append(tensor)
        # BatchNorm's kernel and NumPy write without saying so.
        quiet = [*filter(is_dense, module.buffers()), *filter(_is_small_array, objects)]
        self._rollback = Rollback(_with_their_globals(objects), quiet)

    def journal(self) -> torch_private.DispatchMode:
        """Keeps a copy of each of these tensors that an operator is about to write to."""
        return _Journal(self)

    def save(self, written: Tensor) -> None:
        for tensor in self._by_storage.get(_storage(written), ()):
            self._rollback.save(tensor)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Afterwards all is as before."""
        try:
            with _silenced():
                yield
        finally:
            self._rollback.restore()


def _with_their_globals(objects: list[Any]) -> list[Any]:
    """These objects, and the globals that the user's functions among them name."""
    objects = [node for node in objects if not _is_library_function(node)]
    functions = [node for node in objects if isinstance(node, types.FunctionType)]
    names = [Names(*each) for function in functions for each in usercode.named_globals(function)]
    return [*objects, *names]


def is_dense(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and tensor.is_cpu and not nn.parameter.is_lazy(tensor)
    return plain and not (tensor.is_nested or tensor.is_quantized)


class _Journal(torch_private.DispatchMode):
    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__()
        self._surroundings = surroundings

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for place, name in torch_private.written_arguments(operator):
            value = args[place] if place < len(args) else kwargs.get(name)
            for tensor in filter(is_dense, pytree.operands((value,), {})):
                self._surroundings.save(tensor)
        return operator(*args, **kwargs)


def _is_worth_entering(node: Any) -> bool:
    if isinstance(node, (list, tuple, dict, set)):
        return len(node) <= _LONGEST_CONTAINER
    return not isinstance(node, (Optimizer, DataLoader, Dataset))


def _is_library_function(node: Any) -> bool:
    """Their attributes are caches."""
    is_function = isinstance(node, types.FunctionType)
    return is_function and not usercode.is_user_namespace(node.__globals__)


def _is_small_array(node: Any) -> bool:
    is_array = type(node).__name__ in ("ndarray", "memmap") and node.flags.writeable
    return is_array and not node.dtype.hasobject and node.nbytes <= _LARGEST_ARRAY_BYTES


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(level)
