"""Computes linear layers and convolutions in layers that `ipex.optimize` has made.

Given the user's model, `optimize` would replace its layers, and repack its weights and optimizer
state into shapes that only IPEX can read. So it is given stand-ins, which borrow the weights.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.backends.ipex import ipex_import
from nano_accel.system import autograd, torch_private

LAYERS: dict[Any, Any] = {F.linear: nn.Linear, F.conv2d: nn.Conv2d, F.conv3d: nn.Conv3d}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class StandIn:
    """Serves every layer of one shape. `options` are a convolution's, from `stride` on."""

    def __init__(self, function: Any, weight: Tensor, has_bias: bool, options: Any) -> None:
        self._options = options
        outputs, inputs, *size = weight.shape
        shape = (inputs * options[-1], outputs, size, *options) if options else (inputs, outputs)
        with torch.inference_mode(False), ipex_import.quietly():
            layer = LAYERS[function](*shape, bias=has_bias, device="meta", dtype=torch.float32)
            model = nn.Sequential(layer).to_empty(device="cpu")
            for parameter in model.parameters():
                nn.init.zeros_(parameter)
            # The optimizer is only what makes IPEX prepare for training.
            model, _ = ipex_import.package().optimize(
                model,
                dtype=weight.dtype,
                optimizer=torch.optim.SGD(model.parameters()),
                inplace=True,
                auto_kernel_selection=True,
            )
        self._layer = model[0]
        self._loan: object = None

    @property
    def is_optimized(self) -> bool:
        return hasattr(self._layer, "ctx")

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _Borrowing.apply(self, x, weight, bias)

    def borrow(self, loan: object, weight: Tensor, bias: Tensor | None) -> None:
        if loan is not self._loan:
            self._loan, layer = loan, self._layer
            layer.weight.data.copy_(layer.ctx.pack(self._dense(weight.detach())))
            if bias is not None:
                layer.bias.data.copy_(bias)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        output = self._layer(self._dense(x))
        # PyTorch's own layout, which a later `view` may depend on.
        is_nhwc = self._options and (_is_channels_last(x) or _is_channels_last(weight))
        layout = _CHANNELS_LAST[x.dim()] if is_nhwc else torch.contiguous_format
        # Detached, because autograd forbids in-place changes to a view made in here.
        return output.to(memory_format=layout).contiguous(memory_format=layout).detach()

    def backward(self, grad: Tensor, x: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        layer, kernels = self._layer, torch.ops.torch_ipex
        shared = (layer.weight, layer.bias)
        handle = layer.ctx.get_data_handle()
        if self._options:
            found = kernels.convolution_backward(
                self._dense(x),
                *shared,
                self._dense(grad),
                wanted,
                handle,
                layer.weight_channels_last,
            )
        else:
            rows, grad = (t.reshape(-1, t.shape[-1]).contiguous() for t in (x, grad))
            found = kernels.linear_backward(rows, *shared, grad, wanted, handle)
        return [
            _like(found[0].reshape(x.shape), x) if wanted[0] else None,
            layer.ctx.to_public(found[1]).contiguous() if wanted[1] else None,
            found[2] if wanted[2] else None,
        ]

    def _dense(self, tensor: Tensor) -> Tensor:
        is_nhwc = self._options and self._layer.weight_channels_last
        layout = _CHANNELS_LAST[tensor.dim()] if is_nhwc else torch.contiguous_format
        return tensor.contiguous(memory_format=layout)

    def differentiable_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]
    ) -> Any:
        """IPEX's kernels have no second derivative."""
        if self._options:
            *geometry, groups = self._options
            return torch.ops.aten.convolution_backward(
                grad, x, weight, [len(weight)], *geometry, False, [0], groups, wanted
            )
        rows = grad.reshape(-1, len(weight))
        found = grad @ weight, rows.t() @ x.reshape(len(rows), -1), rows.sum(0)
        return [each if wants else None for each, wants in zip(found, wanted, strict=True)]


class _Borrowing(autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: StandIn, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.layer, ctx.loan = layer, object()
        ctx.save_for_backward(x, weight)
        layer.borrow(ctx.loan, weight, bias)
        return layer.forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, [*ctx.needs_input_grad[1:]]
        if torch.is_grad_enabled():
            with torch.autocast("cpu", enabled=False):
                return None, *ctx.layer.differentiable_backward(grad, x, weight, wanted)
        # A mode might widen the operands, which the packed layer would go on reading as bf16.
        with torch.autocast("cpu", enabled=False), torch_private.unobserved():
            if wanted[0]:
                ctx.layer.borrow(ctx.loan, weight, None)
            return None, *ctx.layer.backward(grad, x, wanted)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and max(tensor.stride()[2:]) > 1


def _like(grad: Tensor, x: Tensor) -> Tensor:
    return grad.contiguous() if x.is_contiguous() else grad
