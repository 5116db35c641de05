import torch
from every_worker import in_workers
from hypothesis import given, settings
from hypothesis import strategies as st

import nano_accel
from nano_accel.engine import execute

LENGTHS = st.lists(st.sampled_from([0, 1, 7, 20_000, 700_001]), min_size=1, max_size=4)


def values(rank, length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)).mul(9).to(dtype)


def reduce_and_gather(lengths, dtype):
    group = execute.current().job.group
    tensors = [values(group.rank, length, dtype) for length in lengths]
    group.all_reduce(tensors, "a test")
    for tensor in tensors:
        expected = sum(values(rank, len(tensor), dtype) for rank in range(group.size))
        torch.testing.assert_close(tensor, expected, atol=1e-4, rtol=0)
    sizes = [lengths[rank % len(lengths)] for rank in range(group.size)]
    parts = [values(group.rank, size, dtype) for size in sizes]
    group.all_gather(parts, "a test")
    assert all(torch.equal(part, values(r, len(part), dtype)) for r, part in enumerate(parts))
    return nano_accel.all_gather(torch.cat(tensors))


@settings(max_examples=12)
@given(lengths=LENGTHS, dtype=st.sampled_from([torch.float32, torch.float64, torch.int64]))
def test_all_reduce_and_all_gather_of_any_size_are_bitwise_equal_on_all_ranks(
    lengths, dtype, workers
):
    first, *others = in_workers(reduce_and_gather, num_processes=workers)(lengths, dtype)
    assert all(torch.equal(first, other) for other in others)


def test_a_mean_that_float16_holds_does_not_overflow_on_the_way(workers):
    def mean():
        group, large = execute.current().job.group, torch.full([50_000], 49152.0).half()
        group.all_reduce([large], "a test", 1 / group.size)
        return large.unique().tolist()

    assert in_workers(mean, num_processes=workers)() == [49152]


def test_gloo_all_reduces_and_all_gathers():
    run = in_workers(reduce_and_gather, process_group_backend="gloo")
    assert torch.equal(*run([700_001, 0, 7], torch.float32))
