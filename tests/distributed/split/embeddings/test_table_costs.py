"""What sharded tables save, in the measures that don't depend on the machine's load."""

import psutil
import torch
from torch import nn

from benchmarks import tables
from nano_accel import accelerate, all_gather


def test_the_bytes_in_a_step_do_not_grow_with_the_table(workers):
    small, large = (tables.bytes_in_a_step(5000, scale, workers, True) for scale in (1, 10))
    assert 0 < large <= 1.01 * small


def test_a_worker_holds_only_its_rows_of_the_weight_the_gradient_and_the_state(workers):
    @accelerate(num_processes=workers, shard_embeddings=True)
    def train(table, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.randint(table.num_embeddings, (4096,))).sum().backward()
            optimizer.step()
        return all_gather(psutil.Process().memory_info().rss)

    def sizes(table):
        """A fused step makes no temporaries, which the allocator would keep."""
        return train(table, torch.optim.Adam(table.parameters(), fused=True))

    idle = sizes(nn.Embedding(100, 64))
    table = nn.Embedding(250_000, 64)
    whole = 4 * table.weight.nbytes
    for before, after in zip(idle, sizes(table), strict=True):
        assert after - before < (1 / workers + 0.1) * whole
