"""Implementations of `linear`. PyTorch's uses MKL for float32, which is slow on AMD's CPUs."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import arithmetic, gemm, layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, gemm_dtype
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library, torch_private

# Below these multiply-accumulates and sizes, the cost of a call outweighs a faster kernel.
_FEWEST_MACS = 1 << 23
_NARROWEST = 32
_FEWEST_TO_SKIP = 1 << 25
_NATIVE = "GEMM", arithmetic.INT16, arithmetic.BF16


def candidates(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Candidates | None:
    if weight.dim() != 2 or input.numel() * len(weight) < _FEWEST_MACS:
        return None
    if (dtype := gemm_dtype(input, weight, bias)) is None:
        return None
    out, inputs = weight.shape
    rows = input.numel() // inputs
    if min(rows, inputs, out) < _NARROWEST or input.shape[-1] != inputs:
        return None
    if bias is not None and bias.shape != (out,):
        return None
    if not weight.requires_grad and input.stride(-1) != 1 and 1 in input.shape[:-1]:
        return None  # the strides of its gradient differ among PyTorch's versions
    products: dict[str, Implementation] = {}
    if dtype is torch.float32 and torch_private.has_onednn_linear():
        products["oneDNN"] = _onednn
    products["GEMM"] = gemm.multiply
    if dtype is torch.float32:
        products |= _coarse_products()
    implementations: dict[str, Implementation] = {"PyTorch": F.linear}
    implementations |= {name: functools.partial(_linear, f, dtype) for name, f in products.items()}
    key = f"linear {inputs} to {out} on {magnitude(rows)} {dtype}"
    may_skip = dtype is torch.float32 and rows * inputs * out >= _FEWEST_TO_SKIP
    then = _with_zeros if may_skip and rows * max(inputs, out) <= gemm.MOST_SPARSE_VALUES else None
    return Candidates(key, (input, weight, bias), implementations, _NATIVE, lowers=True, then=then)


def _coarse_products() -> dict[str, Implementation]:
    products: dict[str, Implementation] = {**gemm.coarse()}
    if arithmetic.BF16 in products:
        products["bf16 oneDNN"] = _onednn_in_bf16
    return products


def _with_zeros(first: Candidates, fastest: str) -> Candidates:
    """Zeros come and go as a model learns, so this is timed on an input that is made for it."""
    x, weight, _ = first.operands
    products = {"PyTorch": _pytorch, "oneDNN": _onednn, "GEMM": gemm.multiply}
    dense = (products | _coarse_products())[fastest]
    sparse = functools.partial(_linear, functools.partial(gemm.sparse_multiply, dense), x.dtype)
    name = f"{fastest} or sparse GEMM" if arithmetic.of(fastest) else "sparse GEMM"
    return Candidates(
        f"zeros in {first.key}",
        first.operands,
        {fastest: first.implementations[fastest], name: sparse},
        {*first.native, name},
        timed=lambda: (_half_zeros(x.shape), weight.detach(), None),
    )


def _pytorch(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # a backward may be called under it
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@native_library.metered
def _onednn(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    # oneDNN copies a transposed left operand, so the narrower one goes there.
    if bias is None and left.stride(1) != 1 and min(left.shape) > right.shape[1]:
        return torch_private.onednn_linear(right.t(), left).t().contiguous()
    return torch_private.onednn_linear(left, right.t(), bias)


def _onednn_in_bf16(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For AMX. PyTorch hands bf16 products to oneDNN, which rounds the result to bf16 too."""
    product = _pytorch(left.bfloat16(), right.bfloat16(), None, dtype).float()
    return product if bias is None else product.add_(bias)


def _differentiable(left: Tensor, right: Tensor, bias: None, dtype: torch.dtype) -> Tensor:
    return torch.mm(left, right.to(left.dtype)).to(dtype)


def _linear(
    multiply: Implementation, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    if x.dim() == 2:
        return _Linear.apply(multiply, dtype, x, weight, bias)
    sides = zip(x.stride(), x.stride()[1:-1], x.shape[1:], strict=False)
    if not (weight.requires_grad or all(outer == step * size for outer, step, size in sides)):
        x = x.contiguous()  # plain takes `bmm`, whose gradient is contiguous
    # As in plain, what is saved is a copy where the rows can't be viewed as one matrix.
    output = _Linear.apply(multiply, dtype, x.reshape(-1, x.shape[-1]), weight, bias)
    return torch_private.unsafe_view(output, (*x.shape[:-1], len(weight)))


def candidates_for_rows(x: Tensor, weight: Tensor, bias: Any, rows: LiveRows) -> Candidates:
    """A float32 layer on some rows of a contiguous matrix. The others become zeros."""

    def ours(multiply: Implementation, *operands: Any) -> Tensor:
        return _Linear.apply(multiply, x.dtype, *operands, rows.index)

    products: dict[str, Implementation] = {"GEMM": gemm.multiply}
    if rows.count * weight.numel() >= _FEWEST_MACS and min(rows.count, *weight.shape) >= _NARROWEST:
        products |= gemm.coarse()
    implementations = {name: functools.partial(ours, each) for name, each in products.items()}
    key = f"linear {weight.shape[1]} to {weight.shape[0]} on {magnitude(rows.count)} listed rows"
    return Candidates(key, (x, weight, bias), implementations, _NATIVE, rows=rows)


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride() == (1, len(matrix))


class _Linear(torch.autograd.Function):
    """`multiply` is given matrices that are contiguous, or the transposes of such."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Implementation,
        dtype: torch.dtype,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *rows: Tensor,
    ) -> Tensor:
        # As in plain, each is kept only if the other's gradient needs it.
        needs_x, needs_weight = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.multiply, ctx.dtypes = multiply, (x.dtype, weight.dtype)
        ctx.transposed = _is_column_major(x), not _is_column_major(weight.t())
        bias = None if bias is None else bias.contiguous()
        # Detached, because autograd forbids in-place changes to a view made in here.
        return multiply(gemm.rows_of(x), _dense(weight).t(), bias, dtype, *rows).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, dtypes = ctx.saved_tensors, gemm.rows_of(grad), ctx.dtypes
        multiply = ctx.multiply if layouts.can_take(grad) else _differentiable
        x = None if x is None else gemm.rows_of(x)
        grad_x = grad_weight = rows = None
        is_float32 = grad.dtype is dtypes[0] is dtypes[1] is torch.float32
        if is_float32 and multiply is not _differentiable and native_library.loaded():
            rows = gemm.nonzero_rows(grad, x)
        on_rows, transposed_on_rows = _on_listed_rows(multiply)
        if weight is not None:
            factors = grad, _dense(weight), None, dtypes[0]
            grad_x = multiply(*factors) if rows is None else on_rows(*factors, rows)
            grad_x = grad_x.t().contiguous().t() if ctx.transposed[0] else grad_x
        if x is not None:
            left, right = (x.to(grad.dtype), grad) if ctx.transposed[1] else (grad, x)
            if rows is None:
                grad_weight = multiply(left.t(), right, None, dtypes[1])
            else:
                grad_weight = transposed_on_rows(left, right, rows)
            grad_weight = grad_weight.t() if ctx.transposed[1] else grad_weight
        grad_bias = gemm.bias_gradient(grad) if ctx.needs_input_grad[4] else None
        return None, None, grad_x, grad_weight, grad_bias, None


def _on_listed_rows(multiply: Implementation) -> tuple[Implementation, Implementation]:
    """Our own GEMMs in the same arithmetic, since no other kernel takes an index."""
    if isinstance(multiply, functools.partial) and multiply.func is gemm.sparse_multiply:
        multiply = multiply.args[0]
    if multiply is _onednn_in_bf16:
        multiply = gemm.Coarse(arithmetic.BF16)
    if isinstance(multiply, gemm.Coarse):
        return multiply, multiply.transposed
    return gemm.multiply, gemm.multiply_transposed


def _dense(matrix: Tensor) -> Tensor:
    return matrix if _is_column_major(matrix) else matrix.contiguous()


def _half_zeros(shape: torch.Size) -> Tensor:
    """Zeros and ones in no order that a CPU could guess, without drawing a number."""
    squares = torch.arange(shape.numel(), device="cpu").square_()
    return (squares % 1_000_003 % 2).float().view(shape)


OPERATORS = [
    Operator(
        "matmul",
        F.linear,
        candidates,
        "large linear layers run in the fastest of MKL, oneDNN and our GEMM",
        "large linear layers run in the faster of MKL and oneDNN",
    ),
]
