"""Runs linear layers and convolutions through Intel's extension for PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.backends.ipex import ipex_import
from nano_accel.backends.ipex.ipex_layers import LAYERS, StandIn
from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Pass

_VERSIONS = (
    "Intel's last release is IPEX 2.8, which needs torch 2.8, Linux and an x86 CPU. Install both "
    'with `pip install ".[ipex]"` in a clone, or leave `use_ipex` out.'
)


class Ipex(Pass):
    name = "use_ipex"
    conflicts = ("matmul", "convolution")

    def is_requested(self, config: Config) -> bool:
        return config.use_ipex

    def skip_reason(self, job: Job) -> str | None:
        if not job.config.use_ipex:
            return "not asked for"
        reason = _unsuited(job.config.precision) or ipex_import.obstacle()
        if reason is not None:
            job.warn(f"{reason}, so the built-in kernels run instead.\n{_VERSIONS}")
        return reason

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        calls, kernels = job.hooks.calls, _Kernels(job)

        def call(proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            with calls.functions.adding(Order.IPEX, kernels.run):
                return proceed(module, args, kwargs)

        calls.models.add(Order.IPEX, call)
        try:
            yield str(kernels)
        finally:
            job.report.applied[self.name] = str(kernels)


def _unsuited(precision: Any) -> str | None:
    if precision in (torch.float64, torch.float16):
        return f"IPEX trains in float32 and bf16, not in {str(precision).removeprefix('torch.')}"
    if precision is torch.bfloat16 and not ipex_import.has_bf16():
        return "IPEX needs AVX-512 or AVX-NE-CONVERT for bf16, which this CPU lacks"
    return None


class _Kernels:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._layers: dict[Any, StandIn | None] = {}
        self._dtypes = {torch.float32} | ({torch.bfloat16} if ipex_import.has_bf16() else set())
        self._failed = False

    def __str__(self) -> str:
        count = self._job.report.uses.get(Ipex.name, 0)  # with those of the caller's own share
        version = ipex_import.package().__version__
        return f"ipex.optimize {version} runs {count} shapes of linear layer and convolution"

    def run(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in LAYERS and not kwargs and len(args) > 1 and can_replace():
            output = self._through_ipex(function, *args)
            if output is not None:
                return output
        return proceed(function, args, kwargs)

    def _through_ipex(
        self, function: Any, x: Any, weight: Any, bias: Any = None, *options: Any
    ) -> Tensor | None:
        operands = [x, weight] if bias is None else [x, weight, bias]
        if not all(map(_is_ordinary, operands)) or not _fits(function, x, weight, bias, options):
            return None
        dtypes = {tensor.dtype for tensor in operands}
        if torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes:
            dtypes = {torch.get_autocast_dtype("cpu")}
        dtype = dtypes.pop()
        if dtypes or dtype not in self._dtypes:
            return None
        x, weight, bias = (t if t is None else t.to(dtype) for t in (x, weight, bias))
        key = function, weight.shape, dtype, bias is not None, options
        with torch.autocast("cpu", enabled=False):
            if key not in self._layers:
                self._layers[key] = self._stand_in(function, weight, bias is not None, options)
            layer = self._layers[key]
            return layer(x, weight, bias) if layer else None

    def _stand_in(self, *description: Any) -> StandIn | None:
        if self._failed:
            return None
        try:
            layer = StandIn(*description)
        except Exception as error:
            self._failed = True
            self._job.warn(
                f"ipex.optimize raised {type(error).__name__}: {str(error):.200}, so PyTorch's "
                f"own kernels run instead.\n{_VERSIONS}"
            )
            return None
        if not layer.is_optimized:
            return None
        self._job.report.count(Ipex.name)
        return layer


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return (
        tensor.is_cpu and tensor.is_floating_point() and not tensor.is_nested and tensor.numel() > 0
    )


def _fits(function: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> bool:
    """Whatever does not is left to PyTorch, which also has the better errors."""
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    if function is F.linear:
        return weight.dim() == 2 and x.dim() > 1 and x.shape[-1] == weight.shape[1]
    dims = 2 if function is F.conv2d else 3
    if len(options) != 4 or not x.dim() == weight.dim() == dims + 2:
        return False
    if dims == 3 and 1 in (x.stride(1), weight.stride(1)):
        return False  # the layout of PyTorch's result then depends on which kernel it takes
    *geometry, groups = options
    if not all(type(each) is tuple and len(each) == dims for each in geometry):
        return False
    sizes = zip(x.shape[2:], weight.shape[2:], *geometry[1:], strict=True)
    return x.shape[1] == weight.shape[1] * groups and all(
        size + 2 * padding > dilation * (kernel - 1) for size, kernel, padding, dilation in sizes
    )
