import functools

import torch
import torch.nn.functional as F

from kernel_cases.comparison import image, with_gradients
from nano_accel.ops import convolution, pooling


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


_CONVOLUTIONS = {
    "Winograd": (convolution.Winograd, [(16, 48, 3, 1, 1), (80, 16, 3, 1, 0)]),
    "im2col": (convolution.Im2col, [(16, 48, 3, 2, 1), (48, 16, 1, 1, 0), (48, 16, 5, 3, 3)]),
    "direct": (convolution.Direct, [(3, 32, 7, 2, 3), (1, 16, 3, 1, 0)]),
    "depthwise": (convolution.Depthwise, [(48, 48, 3, 1, 1), (16, 16, 5, 2, 2)]),
}
CASES = {
    **{name: functools.partial(convolve, *given) for name, given in _CONVOLUTIONS.items()},
    "max_pool": max_pool,
}
