"""What sharded tables save, in the measures that don't depend on the machine's load."""

import psutil
import torch
from every_worker import in_workers, own
from torch import nn
from zoo.parts import descend

from nano_accel import all_gather
from nano_accel.engine import execute
from nano_accel.system.patching import patched


def test_the_bytes_in_a_step_do_not_grow_with_the_table(workers):
    @in_workers(num_processes=workers, shard_embeddings=True)
    def bytes_in_a_step(table, optimizer, ids):
        group, sizes = execute.current().job.group, []

        def counting(owner, name, size):
            plain = getattr(owner, name)
            return patched(owner, name, lambda x, *rest: sizes.append(size(x)) or plain(x, *rest))

        with (
            counting(group, "all_gather", lambda parts: sum(part.nbytes for part in parts)),
            counting(group, "all_reduce", lambda tensors: sum(each.nbytes for each in tensors)),
            counting(group.transport, "barrier", len),
        ):
            descend(optimizer, table(own(ids)).mean())
        return sum(sizes)

    ids = torch.randint(6000, (600,), generator=torch.Generator().manual_seed(0))
    tables = {scale: nn.Embedding(6000 * scale, 64) for scale in (1, 10)}
    small, large = (
        bytes_in_a_step(table, torch.optim.Adam(table.parameters()), ids * scale)
        for scale, table in tables.items()
    )
    assert 100 * 64 * 4 < large <= 1.01 * small


def test_a_worker_holds_only_its_rows_of_the_weight_the_gradient_and_the_state(workers):
    @in_workers(num_processes=workers, shard_embeddings=True)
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
