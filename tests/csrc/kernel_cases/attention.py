import functools

import torch
import torch.nn.functional as F

from kernel_cases.comparison import in_int16, with_gradients
from nano_accel.ops import attention


def attention_by_head(dtype, method=attention._Fused):
    for queries, keys, width, causal in [
        (37, 37, 32, True),
        (20, 70, 21, False),
        (9, 50, 8, False),
        (50, 280, 48, False),
    ]:
        options = attention._Options(causal, 0.2, 0.0)
        mask = None if causal else torch.randn(2, 1, 1, keys).index_fill(3, torch.arange(20), -1e30)
        operands = [torch.randn(2, n, 3, width).transpose(1, 2) for n in (queries, keys, keys)]
        yield from with_gradients(
            lambda *given, options=options, mask=mask: attention._as_flash(
                method, options, *given, mask
            ),
            functools.partial(
                F.scaled_dot_product_attention, attn_mask=mask, is_causal=causal, scale=0.2
            ),
            *(each.to(dtype) for each in operands),
        )


CASES = {
    "attention_by_head": attention_by_head,
    "int16 attention": lambda dtype: in_int16(attention_by_head(dtype, attention._Int16Fused)),
    "bf16 attention": lambda dtype: in_int16(attention_by_head(dtype, attention._Bf16Fused), 20),
}
FLOAT32_ONLY = ["int16 attention", "bf16 attention"]
