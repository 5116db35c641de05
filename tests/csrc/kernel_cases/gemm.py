import torch

from nano_accel.ir.expression import load, make
from nano_accel.ops import gemm
from nano_accel.ops.epilogue import Epilogue
from nano_accel.ops.low_rank import LowRank
from nano_accel.ops.pointwise import Pointwise
from nano_accel.ops.rows import LiveRows


def factors(rows, depth, columns, dtype):
    """In each pair of layouts."""
    a, b = torch.randn(rows, depth).to(dtype), torch.randn(depth, columns)
    return [(x, y) for x in (a, a.t().contiguous().t()) for y in (b, b.t().contiguous().t())]


def dense_gemm(dtype):
    for shape in [(2, 3, 5), (61, 1101, 70), (101, 37, 530)]:
        for a, b in factors(*shape, dtype):
            bias = torch.randn(shape[2])
            yield gemm.multiply(a, b, bias, dtype), a.float() @ b + bias
            yield gemm.multiply(a, b.to(dtype), None, torch.float32), a.float() @ b


def some_rows(count):
    """None, and then rows with gaps at both ends. Each comes with a column of its flags."""
    flags = torch.rand(count) > 0.3
    flags[[0, -1]] = False
    return [(None, 1), (LiveRows(flags, int(flags.sum())), flags[:, None])]


def fused_gemm(dtype):
    for shape in [(41, 601, 70), (171, 37, 290)]:
        kernel = Pointwise(make("tanh", load(0) * 0.1) + load(1), shape[::2], ())
        bias, residual = torch.randn(shape[2]), torch.randn(shape[::2])
        for a, b in factors(*shape, dtype)[:2]:
            for rows, flags in some_rows(len(a)):
                epilogue = Epilogue(kernel, 0, {1: residual}, rows)
                out = gemm.multiply_with(epilogue, a, b, bias, dtype, rows)
                assert torch.equal(out, gemm.multiply(a, b, bias, dtype, rows))
                yield epilogue.result_for(out).output, ((out / 10).tanh() + residual) * flags


def few_rows_gemm(dtype):
    for rows, depth, columns in [(1, 3, 2), (5, 70, 131), (13, 64, 9)]:
        x, weight, bias = (
            torch.randn(rows, depth),
            torch.randn(columns, depth),
            torch.randn(columns),
        )
        yield gemm.multiply_few_rows(x, weight, bias), x @ weight.t() + bias


def low_rank(dtype):
    kernel = LowRank(0.5, 2.0, (False, False))
    for count, inputs, rank, outputs in [(77, 70, 5, 131), (9, 64, 8, 3)]:
        shapes = (count, inputs), (rank, inputs), (outputs, rank), (count, outputs)
        x, down, up, base = (torch.randn(shape, requires_grad=True) for shape in shapes)
        operands = x, down, up, torch.rand(count, inputs) > 0.5, base
        for rows, flags in some_rows(count):
            expected = (base + (x * operands[3]) @ down.t() @ up.t()) * flags
            forward, grad = (
                kernel.forward(operands, rows, True),
                torch.randn(count, outputs) * flags,
            )
            yield forward.output, expected
            found = kernel.backward(operands, forward.kept, None, grad, (True,) * 3, rows)
            yield from zip(found, torch.autograd.grad(expected, operands[:3], grad), strict=True)


def int16_gemm(dtype):
    """Its error is 2e-4, so the results are scaled until that is within float32's limit."""
    multiply = gemm.Coarse("int16")
    for shape in [(61, 1101, 70), (101, 37, 530)]:
        for a, b in factors(*shape, dtype):
            bias, scale = torch.randn(shape[2]), 0.01 / shape[1] ** 0.5
            yield multiply(a, b, bias) * scale, (a @ b + bias) * scale
            a, b = a.clone(), b.clone()
            a[:, 0], b[0, 1::3] = 1e7, 0  # so that these columns need float32
            yield multiply(a, b, bias)[:, 1::3] * scale, (a @ b + bias)[:, 1::3] * scale
            a[:, 0], a[7, 0], b[0] = 1, 1e7, 0  # and here only a few tiles
            yield multiply(a, b, bias)[:, 1::3] * scale, (a @ b + bias)[:, 1::3] * scale


def bf16_gemm(dtype):
    for a, b in factors(61, 1101, 70, dtype):
        yield gemm.Coarse("bf16")(a, b, None), a.bfloat16().float() @ b.bfloat16().float()


def sparse_gemm(dtype):
    for shape in [(530, 50, 140), (21, 410, 33)]:
        for a, b in factors(*shape, torch.float32):
            bias = torch.randn(shape[2])
            yield gemm.sparse_multiply(None, a.relu_(), b, bias, a.dtype), a @ b + bias


def bias_gradient(dtype):
    grad = torch.randn(2801, 48).to(dtype)
    yield gemm.bias_gradient(grad), grad.float().sum(0)


CASES = {
    "dense_gemm": dense_gemm,
    "fused_gemm": fused_gemm,
    "few_rows_gemm": few_rows_gemm,
    "low_rank": low_rank,
    "int16_gemm": int16_gemm,
    "bf16_gemm": bf16_gemm,
    "sparse_gemm": sparse_gemm,
    "bias_gradient": bias_gradient,
}
FLOAT32_ONLY = ["fused_gemm", "few_rows_gemm", "low_rank", "int16_gemm", "bf16_gemm", "sparse_gemm"]
