import functools

import torch
import torch.nn.functional as F

from kernel_cases.comparison import with_gradients
from nano_accel.ops import attention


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


CASES = {"attention_by_head": attention_by_head}
