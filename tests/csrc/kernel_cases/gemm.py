import torch

from nano_accel.ops import gemm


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
    "int16_gemm": int16_gemm,
    "bf16_gemm": bf16_gemm,
    "sparse_gemm": sparse_gemm,
    "bias_gradient": bias_gradient,
}
FLOAT32_ONLY = ["int16_gemm", "bf16_gemm", "sparse_gemm"]
