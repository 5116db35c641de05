"""Runs large float32 linear layers through oneDNN, on CPUs where MKL is the slower library."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel import cpus, torch_private
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.job import Job
from nano_accel.passes.base import Automatic

# Below these, oneDNN's cost for a call outweighs its faster kernel.
_FEWEST_PRODUCTS = 1 << 23
_NARROWEST = 32


class Matmul(Automatic):
    """MKL does not use AVX-512 on AMD's processors, and oneDNN does."""

    name = "matmul"

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision not in (None, torch.float32):
            return "the precision is not float32"
        if not (cpus.is_amd() and cpus.has("avx512f") and torch_private.has_onednn_linear()):
            return "PyTorch's default library suits this CPU"
        if not any(_is_wide(weight) for weight in job.parameters()):
            return "the model has no wide float32 linear layer"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        calls = job.hooks.calls

        def call(proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            if torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
                return proceed(module, args, kwargs)
            with calls.intercepting(calls.KERNELS, _choose_kernel):
                return proceed(module, args, kwargs)

        calls.wrappers.append(call)
        yield "large float32 linear layers run through oneDNN"


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not tensor.is_nested
    )


def _is_wide(weight: Any) -> bool:
    return _is_plain(weight) and weight.dim() == 2 and min(weight.shape) >= _NARROWEST


def _suits(x: Any, weight: Any, bias: Any = None) -> bool:
    return (
        _is_wide(weight)
        and _is_plain(x)
        and x.numel() * len(weight) >= _FEWEST_PRODUCTS
        and x.numel() >= _NARROWEST * x.shape[-1]
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1]))
        and not (torch.is_autocast_enabled("cpu") or may_run_again())
        and not torch_private.in_functional_transform()
    )


def _choose_kernel(proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is F.linear and not kwargs and _suits(*args):
        return _Linear.apply(*(*args, None)[:3])
    return proceed(function, args, kwargs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # As in plain, each is kept only if the other's gradient needs it.
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.save_for_forward(x, weight)
        bias = None if bias is None else bias.contiguous()
        # Detached, because autograd forbids in-place changes to a view made in here.
        return torch_private.onednn_linear(x, weight.contiguous(), bias).detach()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        return F.linear(tangents[0], weight, tangents[2]) + F.linear(x, tangents[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # Only F.linear can be differentiated again.
        linear = F.linear if torch.is_grad_enabled() else torch_private.onednn_linear
        grad = grad.contiguous()
        rows = grad.view(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = linear(grad, weight.contiguous().t())
        if x is not None:
            # oneDNN copies a transposed left operand, so the narrower one goes there.
            x = x.reshape(len(rows), -1).contiguous()
            if rows.shape[1] > x.shape[1] and len(rows) > x.shape[1]:
                grad_weight = linear(x.t(), rows.t()).t().contiguous()
            else:
                grad_weight = linear(rows.t(), x.t())
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
