"""One exercise of each kernel, on shapes with every kind of edge.

Each takes a dtype, and yields pairs of our result and PyTorch's in float32.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from nano_accel.ops import adam, attention, convolution, dropout, gelu, gemm, lstm, norm, pooling
from nano_accel.sparse import zeroing


def image(*shape, dtype):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def with_gradients(ours, theirs, *operands):
    results = []
    for function, cast in ((ours, torch.clone), (theirs, lambda x: x.float().clone())):
        leaves = [cast(x).requires_grad_() for x in operands]
        output = function(*leaves)
        seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(output, leaves, seed.bfloat16().to(output.dtype))
        results.append([output, *grads])
    return zip(*results, strict=True)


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


def convolve(method, shapes, dtype):
    for inputs, out, size, stride, padding in shapes:
        groups = inputs if method is convolution.Depthwise else 1
        weight = torch.randn(out, inputs // groups, size, size)
        yield from with_gradients(
            functools.partial(convolution.Convolution.apply, method, (stride, padding)),
            functools.partial(F.conv2d, stride=stride, padding=padding, groups=groups),
            *(image(7, inputs, 14, 17, dtype=dtype), weight, torch.randn(out)),
        )


def max_pool(dtype):
    for window in [(2, 2, 0), (3, 2, 1), (2, 3, 0)]:
        x = image(5, 48, 23, 25, dtype=dtype)
        ours = pooling.candidates(x, *window).implementations["ours"]
        yield from with_gradients(ours, lambda x, window=window: F.max_pool2d(x, *window), x)


def norms(dtype):
    for channels in (6, 48):
        operands = image(5, channels, 23, 25, dtype=dtype) + 2, *torch.randn(2, channels)
        running = torch.ones(4, channels)

        def batch_norm(x, weight, bias, running=running):
            candidates = norm.batch_norm_candidates(x, *running[:2], weight, bias, True)
            return candidates.implementations["ours"](*candidates.operands)

        def plain(x, weight, bias, running=running):
            return F.batch_norm(x.contiguous(), *running[2:], weight, bias, True)

        yield from with_gradients(batch_norm, plain, *operands)
        yield running[:2], running[2:]
        ours = norm.group_norm_candidates(operands[0], 3).implementations["ours"]
        yield from with_gradients(ours, lambda x, *affine: F.group_norm(x, 3, *affine), *operands)
        x = operands[0]
        shards = [norm.statistics(shard).numpy().tobytes() for shard in (x[:2], x[2:])]
        merged = norm.merged(shards, [2 * 23 * 25, 3 * 23 * 25], None, None, 0)
        yield merged, torch.stack(torch.var_mean(x.float(), (0, 2, 3), correction=0)[::-1])


def attention_by_head(dtype):
    for queries, keys, width, causal in [(37, 37, 32, True), (20, 50, 48, False)]:
        options = attention._Options(causal, 0.2, 0.0)
        operands = [torch.randn(2, n, 3, width).transpose(1, 2) for n in (queries, keys, keys)]
        yield from with_gradients(
            lambda *given, options=options: attention._as_flash(
                attention._Fused, options, *given, None
            ),
            functools.partial(F.scaled_dot_product_attention, is_causal=causal, scale=0.2),
            *(each.to(dtype) for each in operands),
        )


def lstm_layer(dtype):
    layer = nn.LSTM(20, 48)
    weights = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0
    yield from with_gradients(
        lambda *operands: lstm.Layer.apply(dtype, *operands)[0],
        lambda *operands: lstm._plain(*operands)[0],
        *(torch.randn(5, 23, 20), *torch.randn(2, 23, 48), *(each.detach() for each in weights)),
    )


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


def adam_step(dtype):
    for decoupled, decay in [(False, 0.0), (False, 0.1), (True, 0.1)]:
        theirs = torch.randn(5003, requires_grad=True)
        ours, state = theirs.detach().clone(), torch.zeros(2, 5003)
        optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(
            [theirs], 0.1, weight_decay=decay
        )
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": decay}
        for step in (1.0, 2.0):
            theirs.grad = torch.randn(5003) * (torch.arange(5003) > 1000)
            optimizer.step()
            lists = [ours], [theirs.grad], [state[0]], [state[1]], [], [torch.tensor(step)]
            assert adam.step(decoupled, *lists, **settings)
        yield ours, theirs


_CONVOLUTIONS = {
    "Winograd": (convolution.Winograd, [(16, 48, 3, 1, 1), (80, 16, 3, 1, 0)]),
    "im2col": (convolution.Im2col, [(16, 48, 3, 2, 1), (48, 16, 1, 1, 0), (48, 16, 5, 3, 3)]),
    "direct": (convolution.Direct, [(3, 32, 7, 2, 3), (1, 16, 3, 1, 0)]),
    "depthwise": (convolution.Depthwise, [(48, 48, 3, 1, 1), (16, 16, 5, 2, 2)]),
}
CASES = {
    **{name: functools.partial(convolve, *given) for name, given in _CONVOLUTIONS.items()},
    **{
        f.__name__: f
        for f in (dense_gemm, bias_gradient, max_pool, norms, attention_by_head, lstm_layer)
    },
    **{f.__name__: f for f in (exact_gelu, apply_mask, sparse_gemm, bernoulli, adam_step)},
}
FLOAT32_ONLY = "sparse_gemm", "bernoulli", "adam_step"
