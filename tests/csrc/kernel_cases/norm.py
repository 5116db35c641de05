import torch
import torch.nn.functional as F

from kernel_cases.comparison import image, with_gradients
from nano_accel.ops import norm
from nano_accel.ops.norm_stages import Stages
from nano_accel.ops.norm_stages import merged as merged_statistics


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
        shards = [
            Stages(shard.shape).statistics(shard).numpy().tobytes() for shard in (x[:2], x[2:])
        ]
        merged = merged_statistics(shards, [2 * 23 * 25, 3 * 23 * 25], None, None, 0)
        yield merged, torch.stack(torch.var_mean(x.float(), (0, 2, 3), correction=0)[::-1])


CASES = {"norms": norms}
