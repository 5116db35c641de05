"""The limit: a step's FLOPs over this machine's measured matrix-multiply peak."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workloads
from nano_accel.system import torch_private

_SIZES = (512, 1024, 2048)


def step_flops(model: nn.Module, inputs: Tensor, targets: Tensor) -> int:
    """Matrix products and convolutions, forward and backward. Attention counts as unmasked."""
    # The counter does not know the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        F.cross_entropy(model(inputs), targets.flatten()).backward()
    return counter.get_total_flops()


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
        model, _, loader = workloads.build(name, 1)
        gflop[name] = step_flops(model, *next(iter(loader))) / 1e9
    return {"gflop": gflop, "peak": {name: peak_gflops(dtype) for name, dtype in dtypes.items()}}
