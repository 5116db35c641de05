import torch

from nano_accel.system import native_library


def csr_products(dtype):
    """Past the operator, whose dense fallback would hide a refusal."""
    for samples, outputs, inputs in [(70, 131, 77), (33, 20, 1100)]:
        mask = torch.rand(outputs, inputs) < 0.2
        mask[0], mask[1] = True, False
        weight, bias = torch.randn(outputs, inputs) * mask, torch.randn(outputs)
        x, grad = torch.randn(samples, inputs), torch.randn(samples, outputs)
        for index in (None, torch.arange(1, samples, 2)):
            rows = torch.arange(samples) if index is None else index
            shape = len(rows), outputs, inputs, int(mask.sum())
            for stored, is_transposed in ((weight, False), (weight.t().contiguous(), True)):
                out = torch.empty(samples, outputs)
                assert native_library.call(
                    "spmm", x, stored, is_transposed, bias, out, index, shape
                )
                yield out[rows], x[rows] @ weight.t() + bias
            out = torch.full_like(weight, torch.nan)
            assert native_library.call("sddmm", grad, x, mask, out, index, shape)
            yield out, grad[rows].t() @ x[rows] * mask


CASES = {"csr_products": csr_products}
FLOAT32_ONLY = ["csr_products"]
