"""Implementations of `linear`. PyTorch's uses MKL for float32, which is slow on AMD's CPUs."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude, size_class
from nano_accel.ops import arithmetic, embedding, gemm, layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, gemm_dtype
from nano_accel.ops.epilogue import Epilogue
from nano_accel.ops.rows import LiveRows, current
from nano_accel.system import autograd, native_library, torch_private

# Below these multiply-accumulates and sizes, the cost of a call outweighs a faster kernel.
_FEWEST_MACS = 1 << 23
_NARROWEST = 32
# With fewer rows, the size of the weight decides. PyTorch's kernel for one row is nearly as fast.
_FEWEST_WEIGHTS, _FEWEST_WEIGHTS_FOR_ONE_ROW = 1 << 18, 1 << 22
_FEWEST_TO_SKIP = 1 << 25
# The oneDNN of torch 2.16 takes one running sum, however deep. A deeper one would round too much.
_DEEPEST_ONEDNN_SUM = 1536
# Layers share a choice between these sizes. Beyond the last, only so large a part is timed.
_BOUNDS, _LARGEST_TIMED = (64, 256), 768
_NATIVE = "GEMM", arithmetic.INT16, arithmetic.BF16


def candidates(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Candidates | None:
    """Ours also take the options of `_linear`."""
    if weight.dim() != 2:
        return None
    if weight.numel() >= _FEWEST_WEIGHTS and input.numel() < _NARROWEST * weight.shape[1]:
        return _for_few_rows(input, weight, bias)
    if input.numel() * len(weight) < _FEWEST_MACS:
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
    found = _offer(dtype, input, weight, bias)
    may_skip = dtype is torch.float32 and rows * inputs * out >= _FEWEST_TO_SKIP
    may_skip = may_skip and rows * max(inputs, out) <= gemm.MOST_SPARSE_VALUES
    return found._replace(
        timed=lambda: _offer(dtype, *_part(input, weight, bias)),
        then=_with_zeros if may_skip else None,
        gains_unseen=rows * inputs * out >= _FEWEST_TO_SKIP,
    )


def _offer(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Candidates:
    key = f"{_key(weight, x.numel() // weight.shape[1])} rows of {dtype}"
    return Candidates(key, (x, weight, bias), _implementations(dtype), _NATIVE, lowers=True)


def _key(weight: Tensor, rows: int) -> str:
    out, inputs, count = (size_class(size, *_BOUNDS) for size in (*weight.shape, rows))
    return f"linear from {inputs} to {out} on {count}"


def _implementations(dtype: torch.dtype) -> dict[str, Implementation]:
    products: dict[str, Implementation] = {}
    if dtype is torch.float32 and torch_private.has_onednn_linear():
        products["oneDNN"] = _onednn
    products |= {"GEMM": gemm.multiply, **(_coarse_products() if dtype is torch.float32 else {})}
    found: dict[str, Implementation] = {"PyTorch": F.linear}
    return found | {n: functools.partial(_linear, f, dtype) for n, f in products.items()}


def _part(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Any, Any]:
    """Copies of a layer's first rows and columns, which lie as the whole does."""

    def corner(tensor: Tensor) -> Tensor:
        own = tensor.detach()[(slice(_LARGEST_TIMED),) * tensor.dim()]
        return own.clone().requires_grad_(tensor.requires_grad)

    return (
        corner(x.reshape(-1, x.shape[-1])),
        corner(weight),
        bias if bias is None else corner(bias),
    )


def _for_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Candidates | None:
    out, inputs = weight.shape
    rows, operands = x.numel() // inputs, (x, weight, bias)
    if not rows or (rows == 1 and weight.numel() < _FEWEST_WEIGHTS_FOR_ONE_ROW):
        return None
    if gemm_dtype(*operands) is not torch.float32 or x.shape[-1:] != (inputs,):
        return None
    if (bias is not None and bias.shape != (out,)) or min(out, inputs) < _NARROWEST:
        return None
    if not all(each is None or _is_frozen(each) for each in operands):
        return None
    ours: Implementation = _on_few_rows
    if not weight.is_contiguous():
        ours = functools.partial(_linear, gemm.multiply, x.dtype)
    key = f"linear {inputs} to {out} on {magnitude(rows)} few rows"
    key += ", transposed" * (not weight.is_contiguous())
    return Candidates(key, operands, {"PyTorch": F.linear, "GEMM": ours}, _NATIVE)


def _on_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
    return gemm.multiply_few_rows(x, weight, bias)


def _is_frozen(weight: Tensor) -> bool:
    return not (weight.requires_grad and torch.is_grad_enabled())


def _coarse_products() -> dict[str, Implementation]:
    products: dict[str, Implementation] = {**gemm.coarse()}
    if arithmetic.BF16 in products:
        products["bf16 oneDNN"] = _onednn_in_bf16
    return products


def _with_zeros(first: Candidates, fastest: str) -> Candidates:
    """Zeros come and go as a model learns, so this is timed on an input that is made for it."""
    x, weight, _ = first.operands
    products = {"PyTorch": _pytorch, "oneDNN": _onednn, "GEMM": gemm.multiply}
    multiply = functools.partial(gemm.sparse_multiply, (products | _coarse_products())[fastest])
    name = f"{fastest} or sparse GEMM" if arithmetic.of(fastest) else "sparse GEMM"
    sparse = functools.partial(_linear, multiply, x.dtype)

    def timed() -> Candidates:
        rows, part, _ = _part(x, weight.detach(), None)
        own = _offer(x.dtype, _half_zeros(rows.shape), part, None)
        return _with_zeros(own, fastest)

    ways: dict[str, Implementation] = {fastest: first.implementations[fastest], name: sparse}
    return Candidates(
        f"zeros in {first.key}", first.operands, ways, {*first.native, name}, timed=timed
    )


def _pytorch(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # a backward may be called under it
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@native_library.metered
def _onednn(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    parts = math.ceil(len(right) / _DEEPEST_ONEDNN_SUM)
    first, *others = zip(left.tensor_split(parts, 1), right.tensor_split(parts), strict=True)
    product = _onednn_sum(*first, bias)
    for factors in others:
        product += _onednn_sum(*factors, None)
    return product


def _onednn_sum(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if not (right.is_contiguous() or _is_column_major(right)):
        right = right.clone()  # without its gaps, and not transposed
    # oneDNN copies a transposed left operand, so the narrower one goes there.
    if bias is None and left.stride(1) != 1 and min(left.shape) > right.shape[1]:
        return torch_private.onednn_linear(right.t(), _dense(left)).t().contiguous()
    return torch_private.onednn_linear(left, right.t(), bias)


def _onednn_in_bf16(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For AMX. PyTorch hands bf16 products to oneDNN, which rounds the result to bf16 too."""
    product = _pytorch(left.bfloat16(), right.bfloat16(), None, dtype).float()
    return product if bias is None else product.add_(bias)


def _differentiable(left: Tensor, right: Tensor, bias: None, dtype: torch.dtype) -> Tensor:
    return torch.mm(left, right.to(left.dtype)).to(dtype)


def with_matrix(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's own, for a weight of (inputs, outputs). It saves that tensor and not a view."""
    if bias is not None:
        return torch.addmm(bias, x, matrix)
    return (x if matrix.requires_grad or x.dim() == 2 else x.contiguous()) @ matrix


def _linear(
    multiply: Implementation,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    epilogue: Epilogue | None = None,
    rows: LiveRows | None = None,
    is_own: bool = False,
    only_saves: bool = False,
) -> Tensor:
    """It runs the epilogue if it can do so as it goes. `is_own` if the user can't reach `x`.

    With `only_saves` the result is zeros, and only what autograd saves is of use.
    """
    forward = multiply if epilogue is None else _with_epilogue(epilogue, multiply)
    forward = _zeros if only_saves else forward
    if x.dim() == 2 or (is_own and x.is_contiguous()):
        return _Linear.apply((forward, multiply, rows), dtype, x, weight, bias)
    is_a_view = bias is not None and x.is_contiguous()  # as plain's result is
    sides = zip(x.stride(), x.stride()[1:-1], x.shape[1:], strict=False)
    if not (weight.requires_grad or all(outer == step * size for outer, step, size in sides)):
        x = x.contiguous()  # plain takes `bmm`, whose gradient is contiguous
    # As in plain, what is saved is a copy where the rows can't be viewed as one matrix.
    flat = x.reshape(-1, x.shape[-1])
    output = _Linear.apply((forward, multiply, rows), dtype, flat, weight, bias)
    view = Tensor.view if is_a_view else torch_private.unsafe_view
    return view(output, (*x.shape[:-1], weight.shape[0]))


def _zeros(left: Tensor, right: Tensor, bias: Any, dtype: torch.dtype, rows: Any = None) -> Tensor:
    return left.new_zeros(left.shape[0], right.shape[1], dtype=dtype)


def candidates_for_rows(x: Tensor, weight: Tensor, bias: Any, rows: LiveRows | None) -> Candidates:
    """A layer on all or some rows of a contiguous float32 tensor. The others become zeros.

    Each must be given `rows` again. The weight may be bf16, which our GEMM widens as it packs it.
    """
    count = x.numel() // x.shape[-1] if rows is None else rows.count
    products: dict[str, Implementation] = {"GEMM": gemm.multiply}
    if _may_round(count, weight):
        products |= gemm.coarse()
    key = f"{_key(weight, count)} listed rows"
    if layouts.is_bf16(weight):
        key += " with a bf16 weight"
        products.pop(arithmetic.INT16, None)
    ways = {name: functools.partial(_linear, each, x.dtype) for name, each in products.items()}
    found = Candidates(key, (x, weight, bias), ways, _NATIVE, rows=rows)
    on_rows = {name: functools.partial(each, rows=rows) for name, each in ways.items()}
    return found._replace(timed=lambda: found._replace(implementations=on_rows))


def class_of(rows: LiveRows, weight: Tensor) -> tuple[int, bool]:
    """All that `candidates_for_rows` makes of their number."""
    return bisect.bisect_left(_BOUNDS, rows.count), _may_round(rows.count, weight)


def _may_round(count: int, weight: Tensor) -> bool:
    return min(weight.shape) >= _NARROWEST and count >= max(
        _FEWEST_MACS / weight.numel(), _NARROWEST
    )


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride() == (1, matrix.shape[0])


class _Linear(autograd.Function):
    """Its products, for forward and for backward, get contiguous matrices or their transposes."""

    @staticmethod
    def forward(
        ctx: Any,
        product: tuple[Implementation, Implementation, LiveRows | None],
        dtype: torch.dtype,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        forward, multiply, live = product
        # As in plain, each is kept only if the other's gradient needs it.
        _, _, needs_x, needs_weight, _ = ctx.needs_input_grad
        # Plain saves a view of the weight, which keeps its memory if `.data` is replaced.
        alias = weight.detach() if needs_x and torch_private.base_of(weight) is None else None
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None, alias)
        shape, (out, inputs) = x.shape, weight.shape
        transposed = _is_column_major(x), weight.stride() != (inputs, 1)
        ctx.own = multiply, live, shape, (x.dtype, weight.dtype), transposed
        bias = None if bias is None else bias.contiguous()
        rows = () if live is None else (live,)
        output = forward(gemm.rows_of(x), _dense(weight).t(), bias, dtype, *rows)
        # Detached, because autograd forbids in-place changes to a view made in here.
        return (output if len(shape) == 2 else output.view(*shape[:-1], out)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, alias), grad = ctx.saved_tensors, gemm.rows_of(grad)
        multiply, live, shape, dtypes, transposed = ctx.own
        if alias is not None and not torch_private.are_aliases(weight, alias):
            weight = layouts.with_values(weight, alias)
        multiply = multiply if layouts.can_take(grad) else _differentiable
        x = None if x is None else gemm.rows_of(x)
        grad_x = grad_weight = rows = None
        is_float32 = grad.dtype is dtypes[0] is torch.float32
        on_rows, transposed_on_rows = _on_listed_rows(multiply)
        if is_float32 and multiply is not _differentiable and native_library.loaded():
            rows = gemm.nonzero_rows(grad, x, current(live))
            # Our own GEMM takes a list of all rows too, so that a tape need not know which it is.
            is_ours = on_rows is gemm.unless_dense(multiply, grad)
            rows = rows if is_ours or rows.count < len(grad) else None
        if weight is not None:
            factors = grad, _dense(weight), None, dtypes[0]
            grad_x = multiply(*factors) if rows is None else on_rows(*factors, rows)
            if len(shape) > 2:
                grad_x = torch_private.unsafe_view(grad_x.contiguous(), shape)
            elif transposed[0]:
                grad_x = grad_x.t().contiguous().t()
        if x is not None:
            left, right = (x.to(grad.dtype), grad) if transposed[1] else (grad, x)
            if rows is None:
                grad_weight = multiply(left.t(), right, None, dtypes[not is_float32])
            else:
                grad_weight = transposed_on_rows(left, right, rows)
            grad_weight = grad_weight.t() if transposed[1] else grad_weight
            embedding.note_gradient(ctx, 1, grad_weight)
        grad_bias = gemm.bias_gradient(grad) if ctx.needs_input_grad[4] else None
        return None, None, grad_x, grad_weight, grad_bias


def _with_epilogue(epilogue: Epilogue, multiply: Implementation) -> Implementation:
    if (dense := gemm.dense_of(multiply)) is not multiply:
        return functools.partial(gemm.sparse_multiply, _with_epilogue(epilogue, dense))
    if multiply not in (gemm.multiply, gemm.Coarse(arithmetic.BF16)):
        return multiply
    return functools.partial(gemm.multiply_with, epilogue, in_bf16=multiply is not gemm.multiply)


def _on_listed_rows(multiply: Implementation) -> tuple[Implementation, Implementation]:
    """Our own GEMMs in the same arithmetic, since no other kernel takes an index."""
    multiply = gemm.dense_of(multiply)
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
