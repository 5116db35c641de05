import torch

from benchmarks.studies.operators import aggregate_in_pytorch
from kernel_cases.comparison import with_gradients
from nano_accel.ops import message_passing


def aggregate(dtype):
    """Heads narrower than a vector or wider than a block, and edges for several threads."""
    for edges, columns, heads in ((20_000, 10, 1), (300, 12, 4), (300, 64, 1), (300, 302, 2)):
        source, target = torch.randint(37, (edges,)), torch.randint(41, (edges, 2)).int()[:, 0]

        def along_edges(function, source=source, target=target):
            return lambda x, weight, base: function(x, source, weight, target, base, 41)

        message_passing._cache = ()  # or another variant's sorting would be used
        yield from with_gradients(
            along_edges(message_passing.aggregate),
            along_edges(aggregate_in_pytorch),
            *(torch.randn(37, columns), torch.randn(edges, heads), torch.randn(41, columns)),
        )


CASES = {"aggregate": aggregate}
FLOAT32_ONLY = ["aggregate"]
