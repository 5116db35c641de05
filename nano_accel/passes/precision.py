"""Trains in float64 or float32 by casting the model, and in bf16 or float16 by autocast."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nano_accel import cpus, trees
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.job import Job
from nano_accel.passes.base import Pass
from nano_accel.passes.loss_scale import LossScale

_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "asimdhp"),
}


class Precision(Pass):
    name = "precision"

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision is None:
            return "not asked for"
        return None if job.modules else "no model was found"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        dtype = job.config.precision
        assert dtype is not None
        name = str(dtype).removeprefix("torch.")
        if dtype not in _NATIVE:
            with _cast(job, dtype):
                yield f"the model and its inputs are {name}"
            return
        if not cpus.has(*_NATIVE[dtype]):
            job.warn(
                f"This CPU has no native {name}, so training will be slower than in float32. "
                "Leave `precision` out for speed."
            )
        # Autocast passes over float64, so such a model is float32 for the length of the call.
        is_double = any(parameter.dtype is torch.float64 for parameter in job.parameters())
        with _cast(job, torch.float32) if is_double else contextlib.nullcontext():
            job.hooks.calls.wrappers.append(functools.partial(_autocast, dtype))
            if dtype is torch.float16:
                scale = LossScale(job.notes_on(job.modules[0]))
                job.hooks.backward.insert(0, scale.backward)
                job.hooks.steps.append(scale.step)
            yield f"{name} autocast in each model call, with float32 weights and outputs"


def _autocast(dtype: torch.dtype, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
    # For each call: around the whole loop, autocast would keep using its first copy of the weights.
    with torch.autocast("cpu", dtype=dtype):
        output = proceed(module, args, kwargs)
    return trees.map_tensors(lambda t: t.float() if t.dtype is dtype else t, output, objects=True)


def _to(dtype: torch.dtype, tree: Any) -> Any:
    return trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


@contextlib.contextmanager
def _cast(job: Job, dtype: torch.dtype) -> Iterator[None]:
    def call(proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        return proceed(module, _to(dtype, args), _to(dtype, kwargs))

    def tensors() -> dict[int, Tensor]:
        buffers = (buffer for module in job.modules for buffer in module.buffers())
        return {id(t): t for t in (*job.parameters(), *buffers) if t.is_floating_point()}

    job.hooks.calls.wrappers.insert(0, call)
    originals = {key: (t, t.data) for key, t in tensors().items() if t.dtype is not dtype}
    for tensor, data in originals.values():
        _rebind(job, tensor, data.to(dtype))
    try:
        with _MixedOperands(dtype):
            yield
    finally:
        for tensor, data in originals.values():
            # Into the old memory, which other tensors may share.
            fits = data.shape == tensor.data.shape
            _rebind(job, tensor, data.copy_(tensor.data) if fits else tensor.data.to(data.dtype))


def _rebind(job: Job, tensor: Tensor, data: Tensor) -> None:
    """Gives `tensor` data of another dtype, and casts its gradient and optimizer state to match."""
    grad, old = tensor.grad, tensor.dtype
    tensor.grad, tensor.data = None, data
    if grad is not None:
        tensor.grad = grad.to(data.dtype)
    for optimizer in job.optimizers:
        state = optimizer.state.get(tensor, {})
        for key, value in state.items():
            if key != "step":
                state[key] = trees.map_tensors(
                    lambda t: t.to(data.dtype) if t.dtype is old else t, value
                )


class _MixedOperands(TorchFunctionMode):
    """The loop's own tensors, such as targets, keep their dtype. Casts them where torch won't."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        dtypes = {t.dtype for t in trees.operands(args, kwargs) if t.is_floating_point()}
        name = getattr(function, "__name__", "")
        if (
            len(dtypes) < 2
            or self._dtype not in dtypes
            or name.endswith("_")
            and name != "__matmul__"
        ):
            return function(*args, **kwargs)
        if not name.endswith("_loss"):  # some losses take mixed operands, then fail in backward
            with contextlib.suppress(RuntimeError, ValueError):
                return function(*args, **kwargs)
        return function(*_to(self._dtype, args), **_to(self._dtype, kwargs))
