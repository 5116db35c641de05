"""A call's FLOPs in matmuls and convolutions, and this CPU's measured peak."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from nano_accel.system import torch_private

_SIZES = (512, 1024, 2048)


def _convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *settings: Any, out_val: Any
) -> int:
    """Each gradient costs what forward does. PyTorch's formula overlooks the groups."""
    *_, is_transposed, _, _, is_wanted = settings
    image = x if is_transposed else grad
    return 2 * image[:, 0].numel() * weight.numel() * sum(is_wanted[:2])


def _lstm(passes: int, x: Tensor, of_input: Tensor, of_state: Tensor, *_: Any, out_val: Any) -> int:
    return passes * 2 * x[..., 0].numel() * (of_input.numel() + of_state.numel())


_FORMULAS: dict[Any, Any] = flop_registry | {
    torch.ops.aten.convolution_backward: _convolution_backward,
    torch.ops.aten.mkldnn_rnn_layer: functools.partial(_lstm, 1),
    torch.ops.aten.mkldnn_rnn_layer_backward: functools.partial(_lstm, 2),
}


class _Counter(TorchDispatchMode):
    """`FlopCounterMode` follows modules with hooks that refuse a gradient inside `forward`."""

    flops = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if formula := _FORMULAS.get(function.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=output)
        return output


def flops_of(plain_call: Callable[[], object]) -> int:
    """As if all were dense: padding counts, and attention is unmasked."""
    # There is no formula for the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), _Counter() as counter:
        plain_call()
    return counter.flops


def peak_flops(dtype: torch.dtype) -> float:
    """The most in a second that either of PyTorch's libraries reaches, on a square matmul."""
    kernels = [F.linear, *([torch_private.onednn_linear] * torch_private.has_onednn_linear())]
    rates = []
    for size in _SIZES:
        operands = torch.randn(2, size, size).to(dtype)
        for kernel in kernels:
            seconds = min(timeit.repeat(functools.partial(kernel, *operands), number=1, repeat=8))
            rates.append(2 * size**3 / seconds)
    return max(rates)
