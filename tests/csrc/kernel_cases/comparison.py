import torch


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


def in_int16(pairs, coarser=1):
    """Its error is about 3e-4, so the results are scaled until that is within float32's limit."""
    for ours, theirs in pairs:
        scale = 0.01 / coarser / theirs.abs().max()
        yield ours * scale, theirs * scale
