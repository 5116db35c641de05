import math

import forcing
import torch
import torch.nn.functional as F

from kernel_cases.comparison import with_gradients
from nano_accel import accelerate
from nano_accel.ops import dropout, gelu
from nano_accel.sparse import zeroing
from nano_accel.system import native_library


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


def program(dtype):
    def chain(x, scale):
        y = F.gelu(F.layer_norm(x, x.shape[-1:], scale)) + F.silu(x).tanh()
        return (y * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1)).softmax(-1) + y.relu()

    layer = torch.nn.Linear(1, 1)
    layer.forward, fast = chain, accelerate(lambda *given: layer(*given), disable="allocator")
    for shape in [(3, 11, 37), (5, 1100)]:
        with forcing.forced("first"):
            operands = torch.randn(shape), torch.randn(shape[-1])
            yield from with_gradients(fast, chain, *operands)
        assert "pointwise" in fast.report.operators


def checksum(dtype):
    def of(values):
        return native_library.call("checksum", values, values.nbytes)

    for count in (3, 1025, 300_001):
        values = torch.randn(count + 1).to(dtype)[1:]
        others = [values.clone(), values.roll(512 if count > 3 else 1), -values]
        others += [values.index_fill(0, torch.tensor(place), 9) for place in (0, count - 1)]
        is_same = torch.tensor([float(of(values) == of(each)) for each in others])
        yield is_same, torch.tensor([1.0, 0, 0, 0, 0])


def spans(dtype):
    for count in (3, 37, 70_001):
        a, b, out = torch.randn(count), torch.randn(count), torch.empty(count)
        native_library.call("add_floats", a, b, out, count)
        yield out.clone(), a + b
        native_library.call("copy_floats", a, out, count)
        yield out, a
        others = [out, *(a.index_fill(0, torch.tensor(n), math.inf) for n in (0, count - 1))]
        answers = [native_library.call("are_equal", a, each, count) for each in others]
        answers += [native_library.call("are_finite", each, count) for each in others]
        yield torch.tensor(answers).float(), torch.tensor([1.0, 0, 0] * 2)


CASES = {
    "spans": spans,
    "checksum": checksum,
    "exact_gelu": exact_gelu,
    "bernoulli": bernoulli,
    "apply_mask": apply_mask,
    "program": program,
}
FLOAT32_ONLY = ["bernoulli", "program", "spans"]
