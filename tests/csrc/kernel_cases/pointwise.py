import torch
import torch.nn.functional as F

from kernel_cases.comparison import with_gradients
from nano_accel.ops import dropout, gelu
from nano_accel.sparse import zeroing


def exact_gelu(dtype):
    x = (torch.randn(131_088) * 3).to(dtype)
    yield from with_gradients(gelu.candidates(x).implementations["ours"], F.gelu, x)


def bernoulli(dtype):
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for count in (1, 1001, 312):
        expected = torch.empty(count).bernoulli_(0.3, generator=theirs)
        yield dropout._mask(expected.shape, 0.3, ours), expected


def apply_mask(dtype):
    for each in (dtype, torch.float64):
        values, mask = torch.randn(40_001).to(each), torch.rand(40_001) > 0.5
        expected = values * mask
        assert zeroing.zero(values, mask)
        assert not zeroing.zero(values, mask)
        yield values, expected


CASES = {"exact_gelu": exact_gelu, "bernoulli": bernoulli, "apply_mask": apply_mask}
FLOAT32_ONLY = ["bernoulli"]
