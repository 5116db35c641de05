"""Runs a model call that must leave no trace, and tells what it would have changed."""

from __future__ import annotations

import contextlib
import io
import logging
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from nano_accel import generators, reach, torch_private, trees, usercode
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.parallel.plan import Plan
from nano_accel.snapshot import Change, Names, Snapshot

_LONGEST_CONTAINER = 10_000
_LARGEST_ARRAY_BYTES = 1 << 20


class Effects(NamedTuple):
    changes: list[Change]
    # Each tensor or array that was written to, with its new contents.
    writes: list[tuple[Any, Any]]
    generators: generators.States


class Surroundings:
    """Everything that a model call can reach: the model, its arguments and the globals it names."""

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        roots = [(type(module).__name__, module), ("its arguments", (args, kwargs))]
        found = list(reach.walk(roots, _is_worth_entering))
        self.paths = {id(node): path for path, node in found}
        objects = [node for _, node in found]
        self.tensors = [node for node in objects if isinstance(node, Tensor) and is_dense(node)]
        self._snapshot = snapshot_of(objects)
        self._generators = generators.get()
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in self.tensors:
            self._by_storage.setdefault(_storage(tensor), []).append(tensor)
        # BatchNorm's kernel and NumPy write without saying so.
        quiet = [*filter(is_dense, module.buffers()), *filter(_is_small_array, objects)]
        self._saved = {id(each): (each, copy_of(each)) for each in quiet}
        self.effects = Effects([], [], self._generators)

    def journal(self) -> torch_private.DispatchMode:
        """Keeps a copy of each of these tensors that an operator is about to write to."""
        return _Journal(self)

    def save(self, written: Tensor) -> None:
        for tensor in self._by_storage.get(_storage(written), ()):
            if id(tensor) not in self._saved:
                self._saved[id(tensor)] = tensor, copy_of(tensor)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Afterwards all is as before, and `effects` has what was undone."""
        try:
            with _silenced():
                yield
        finally:
            changes, states = self._snapshot.restore(), generators.get()
            generators.put(self._generators)
            written = [(now, old) for now, old in self._saved.values() if not is_equal(now, old)]
            self.effects = Effects(changes, [(now, copy_of(now)) for now, _ in written], states)
            for target, old in written:
                overwrite(target, old)

    def drew_from_python(self) -> bool:
        before, after = self._generators, self.effects.generators
        return not generators.same(before | {"torch": None}, after | {"torch": None})


def undoing(plan: Plan) -> contextlib.ExitStack:
    """Closing it takes back a call that followed `plan`. This is cheap enough for every call."""
    stack = contextlib.ExitStack()
    if plan.other_generators:
        stack.callback(generators.put, generators.get())
    else:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
    for target in plan.writes:
        stack.callback(overwrite, target, copy_of(target))
    if plan.changes:
        stack.callback(Snapshot(plan.changes).restore)
    return stack


def snapshot_of(objects: list[Any]) -> Snapshot:
    """Of these objects, and of the globals that the user's functions among them name."""
    objects = [node for node in objects if not _is_library_function(node)]
    functions = [node for node in objects if isinstance(node, types.FunctionType)]
    names = [Names(*each) for function in functions for each in usercode.named_globals(function)]
    return Snapshot([*objects, *names])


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
            for tensor in filter(is_dense, trees.operands((value,), {})):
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


def is_writable_array(node: Any) -> bool:
    is_array = type(node).__name__ in ("ndarray", "memmap") and node.flags.writeable
    return is_array and not node.dtype.hasobject


def _is_small_array(node: Any) -> bool:
    return is_writable_array(node) and node.nbytes <= _LARGEST_ARRAY_BYTES


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value.copy()


def is_equal(now: Any, old: Any) -> bool:
    return torch.equal(now, old) if isinstance(now, Tensor) else now.tobytes() == old.tobytes()


def overwrite(target: Any, old: Any) -> None:
    if isinstance(target, Tensor):
        target.data.copy_(old)
    else:
        target[...] = old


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
