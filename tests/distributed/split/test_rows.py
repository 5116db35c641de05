import types

import torch
from hypothesis import given
from hypothesis import strategies as st

from nano_accel.distributed.split import fingerprint
from nano_accel.distributed.split.plan import shortest_cycle
from nano_accel.distributed.split.rows import Layout, Rows


@given(st.integers(2, 6), st.integers(0, 20), st.integers(1, 3), st.booleans())
def test_the_workers_rows_are_each_sample_once(size, spare, each, interleaved):
    batch = size + spare
    samples = torch.arange(batch)
    whole = (samples.repeat(each) if interleaved else samples.repeat_interleave(each)).expand(2, -1)
    layout, taken = Layout(1, interleaved and each > 1), []
    for rank in range(size):
        rows = Rows(types.SimpleNamespace(size=size, rank=rank), batch)
        own = rows.take(whole, layout)
        assert layout in rows.layouts(own.shape, whole.shape)
        assert rows.whole_shape(own.shape, layout) == list(whole.shape)
        taken.append(own[0].unique())
    assert torch.equal(torch.cat(taken), samples)
    assert max(map(len, taken)) == -(-batch // size)


@given(st.integers(2, 30_000), st.data(), st.sampled_from([torch.float32, torch.int64]))
def test_a_fingerprint_notices_two_swapped_values(length, data, dtype):
    values = torch.arange(length + 1, dtype=dtype)[1:]
    pair = data.draw(st.lists(st.integers(0, length - 1), min_size=2, max_size=2, unique=True))
    swapped = values.clone()
    assert fingerprint.of_tree(swapped) == fingerprint.of_tree(values)
    swapped[pair] = values[pair[::-1]]
    assert fingerprint.of_tree(swapped) != fingerprint.of_tree(values)


def test_a_cycle_is_as_short_as_it_can_be():
    assert shortest_cycle([1, 1, 1]) == (1,)
    assert shortest_cycle([1, 2, 1, 2]) == (1, 2)
    assert shortest_cycle([1, 2, 1]) == (1, 2, 1)
