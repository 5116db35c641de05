"""The limit: a step's FLOPs over this machine's measured matrix-multiply peak."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import suite
from nano_accel.system import torch_private

_SIZES = (512, 1024, 2048)
_STEPS = 3  # padded batches differ in length


class _Counter(TorchDispatchMode):
    """`FlopCounterMode` follows modules with hooks that refuse a gradient inside `forward`."""

    flops = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if formula := flop_registry.get(function.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=output)
        return output


def step_flops(model: nn.Module, batch: Any) -> int:
    """Matrix products and convolutions, forward and backward. Attention counts as unmasked."""
    # There is no formula for the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), _Counter() as counter:
        suite.loss_of(model, batch).backward()
    return counter.flops


def peak_gflops(dtype: torch.dtype, sizes: Sequence[int] = _SIZES) -> float:
    """The best that either of PyTorch's libraries reaches, on any of these squares."""
    kernels = [F.linear, *([torch_private.onednn_linear] * torch_private.has_onednn_linear())]
    rates = []
    for size in sizes:
        operands = torch.randn(2, size, size).to(dtype)
        for kernel in kernels:
            seconds = min(timeit.repeat(functools.partial(kernel, *operands), number=1, repeat=8))
            rates.append(2 * size**3 / seconds / 1e9)
    return max(rates)


def measure(names: Sequence[str], native_bf16: bool) -> dict[str, dict[str, float]]:
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if native_bf16 else {})
    gflop = {}
    for name in names:
        model, _, loader, *_ = suite.build(name, _STEPS)
        gflop[name] = sum(step_flops(model, batch) for batch in loader) / _STEPS / 1e9
    return {"gflop": gflop, "peak": {name: peak_gflops(dtype) for name, dtype in dtypes.items()}}
