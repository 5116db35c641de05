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


def sparse_gemm(dtype):
    for shape in [(530, 50, 140), (21, 410, 33)]:
        for a, b in factors(*shape, torch.float32):
            bias = torch.randn(shape[2])
            yield gemm.sparse_multiply(None, a.relu_(), b, bias, a.dtype), a @ b + bias


def bias_gradient(dtype):
    grad = torch.randn(2801, 48).to(dtype)
    yield gemm.bias_gradient(grad), grad.float().sum(0)


CASES = {"dense_gemm": dense_gemm, "sparse_gemm": sparse_gemm, "bias_gradient": bias_gradient}
FLOAT32_ONLY = ["sparse_gemm"]
