"""Gives a job's models another dtype for the length of the call."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nano_accel.engine.job import Job
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.hooks.chain import Order
from nano_accel.passes import retry
from nano_accel.system import pytree


@contextlib.contextmanager
def cast(job: Job, dtype: torch.dtype) -> Iterator[None]:
    unmixed = functools.partial(_unmixed, dtype)
    casts, mixed = _Casts(dtype, job.optimizers), retry.LoopMode(unmixed)

    def call(proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if may_run_again():  # the second run would get the inputs as they are
            return proceed(module, args, kwargs)
        return proceed(module, _to(dtype, args), _to(dtype, kwargs))

    def in_backward(proceed: backward.Proceed, request: backward.Request) -> Any:
        with retry.LoopMode(unmixed):  # checkpointing runs layers again in here
            return proceed(request)

    def step(optimizer: Optimizer, has_closure: bool) -> contextlib.nullcontext[None]:
        casts.meet(optimizer)
        return contextlib.nullcontext()

    def take_in(models: Sequence[nn.Module], others: Sequence[Tensor] = ()) -> None:
        job.recast |= casts.add(models, others)

    job.hooks.calls.models.add(Order.CAST, call)
    job.hooks.backward.add(Order.RECOMPUTED_CAST, in_backward)
    job.hooks.steps.add(Order.CAST, step)
    job.on_model.append(lambda model, _: take_in([model]))
    job.on_thread.append(mixed.start)
    try:
        take_in(job.modules, job.parameters())
        mixed.start()
        yield
    finally:
        mixed.end()
        casts.undo()


class _Casts:
    """The tensors that have been cast, with their old memory. It keeps no model alive."""

    def __init__(self, dtype: torch.dtype, optimizers: Iterable[Optimizer]) -> None:
        self._dtype, self._optimizers = dtype, weakref.WeakSet(optimizers)
        self._originals: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._dtypes: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.dtype]]
        self._dtypes = weakref.WeakKeyDictionary()

    def add(self, models: Sequence[nn.Module], others: Sequence[Tensor]) -> bool:
        found = [*others]
        for layer in (layer for model in models for layer in model.modules()):
            own = _floats_of(layer)
            self._dtypes.setdefault(layer, {name: tensor.dtype for name, tensor in own.items()})
            found += own.values()
        tensors = {id(t): t for t in found if t.is_floating_point() and t.dtype is not self._dtype}
        copies = _copies([tensor.data for tensor in tensors.values()], self._dtype)
        for tensor, copy in zip(tensors.values(), copies, strict=True):
            self._originals[tensor] = tensor.data
            _rebind(tensor, copy, self._optimizers)
        return bool(tensors)

    def meet(self, optimizer: Optimizer) -> None:
        """One that the function made may come with a loaded state, and may outlive the call."""
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            for tensor, old in self._originals.items():
                _cast_state(optimizer, tensor, old.dtype)

    def undo(self) -> None:
        for tensor, old in [*self._originals.items()]:
            # Into the old memory, which other tensors may share. An expanded tensor refuses that.
            fits = old.shape == tensor.data.shape and 0 not in old.stride()
            data = old.copy_(tensor.data) if fits else tensor.data.to(old)
            _rebind(tensor, data, self._optimizers)
        for layer, dtypes in [*self._dtypes.items()]:  # those that the function replaced
            for name, tensor in _floats_of(layer).items():
                if tensor.dtype is self._dtype and dtypes.get(name, self._dtype) is not self._dtype:
                    _rebind(tensor, tensor.data.to(dtypes[name]), self._optimizers)


def _floats_of(layer: nn.Module) -> dict[str, Tensor]:
    own = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return {name: tensor for name, tensor in own if tensor.is_floating_point()}


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """Each tensor in `dtype`. Those that share memory still do."""

    def memory(tensor: Tensor) -> Any:
        dense = tensor.layout is torch.strided and tensor.numel()
        return (tensor.untyped_storage().data_ptr(), tensor.dtype) if dense else id(tensor)

    users = collections.Counter(map(memory, tensors))
    shared: dict[Any, Tensor] = {}
    for tensor in tensors:
        key = memory(tensor)
        if users[key] == 1:
            yield tensor.to(dtype)
            continue
        if key not in shared:
            shared[key] = tensor.new_empty(0).set_(tensor.untyped_storage()).to(dtype)
        yield shared[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _rebind(tensor: Tensor, data: Tensor, optimizers: Iterable[Optimizer]) -> None:
    """Gives `tensor` data of another dtype, and casts its gradient and optimizer state to match."""
    grad, old = tensor.grad if tensor.is_leaf else None, tensor.dtype
    tensor.grad, tensor.data = None, data
    if grad is not None:
        tensor.grad = grad.to(data.dtype)
    for optimizer in optimizers:
        _cast_state(optimizer, tensor, old)


def _cast_state(optimizer: Optimizer, tensor: Tensor, old: torch.dtype) -> None:
    state = optimizer.state.get(tensor, {})
    for key, value in state.items():
        if key != "step":
            state[key] = pytree.map_tensors(
                lambda t: t.to(tensor.dtype) if t.dtype is old else t, value
            )


def _to(dtype: torch.dtype, tree: Any) -> Any:
    return pytree.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def _unmixed(
    dtype: torch.dtype, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs
) -> Any:
    """The loop's own tensors, such as targets, keep their dtype. Casts them where torch won't."""
    # Dynamo can't trace the question for a function's name, which is otherwise the cheaper one.
    if torch.compiler.is_dynamo_compiling() and not _is_mixed(dtype, args, kwargs):
        return proceed(function, args, kwargs)
    if not (retry.is_loss(function) and _is_mixed(dtype, args, kwargs)):
        try:
            return proceed(function, args, kwargs)
        except Exception as error:
            if not (retry.may_be_about_dtypes(error) and _is_mixed(dtype, args, kwargs)):
                raise
    # What is written to keeps its dtype, or a copy would round the values that are left alone.
    written = [t for t in pytree.tensors(_written(function, args, kwargs)) if t.is_floating_point()]
    common = written[0].dtype if written else dtype
    return retry.on_copies(
        lambda own: common if own.is_floating_point else own, proceed, function, args, kwargs
    )


def _is_mixed(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> bool:
    dtypes = {t.dtype for t in pytree.operands(args, kwargs) if t.is_floating_point()}
    return len(dtypes) > 1 and dtype in dtypes


def _written(function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("batch_norm", "instance_norm"):
        return args[1:3], kwargs.get("running_mean")
    in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and name[-2:] != "__")
    return args[:1] if in_place else kwargs.get("out")
