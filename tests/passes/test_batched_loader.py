import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from nano_accel import accelerate

DATASETS = {
    "whole": lambda data: data,
    "subset": lambda data: Subset(data, [4, 0, 0, 2, 6]),
    "subset by a tensor": lambda data: Subset(data, torch.tensor([4, 0, 2])),
    "nested subset": lambda data: Subset(Subset(data, range(1, 7)), [5, 0, 3]),
    "negative rows": lambda data: Subset(data, [-1, 2, -3]),
}
COLUMNS = {
    "labels": lambda x: x[:, 0, 0, 0].long(),
    "flags": lambda x: x > 9,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand_as(x),
    "empty": lambda x: x[:, :0],
}
IMAGES = torch.arange(7 * 24.0).view(7, 2, 3, 4)


def two_epochs(loader):
    return [*loader, *loader]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    dataset=st.sampled_from(list(DATASETS)),
    columns=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=3),
    batch_size=st.integers(1, 8),
    order=st.sampled_from(["given", "shuffled", "weighted"]),
    drop_last=st.booleans(),
)
def test_batches_are_plain(both, dataset, columns, batch_size, order, drop_last):
    data = DATASETS[dataset](TensorDataset(*(COLUMNS[name](IMAGES) for name in columns)))
    sampler = WeightedRandomSampler(range(1, len(data) + 1), 9) if order == "weighted" else None
    loader = DataLoader(data, batch_size, order == "shuffled", sampler, drop_last=drop_last)
    plain, fast = both(two_epochs, loader)
    assert list(map(type, fast)) == list(map(type, plain))
    assert_close(fast, plain, atol=0, rtol=0)
    assert [t.is_contiguous() for b in fast for t in b] == [
        t.is_contiguous() for b in plain for t in b
    ]


def test_no_sample_is_fetched_alone(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *args: pytest.fail("one sample"))
    batches = accelerate(lambda: list(DataLoader(TensorDataset(IMAGES), 4)))()
    assert_close(torch.cat([images for (images,) in batches]), IMAGES)


def test_changing_a_batch_leaves_the_dataset_alone():
    data = TensorDataset(torch.ones(4))
    accelerate(lambda: [batch.zero_() for (batch,) in DataLoader(data, 4)])()
    assert data.tensors[0].tolist() == [1, 1, 1, 1]


def test_a_row_past_the_end_raises_the_plain_error():
    loader = DataLoader(TensorDataset(IMAGES), batch_sampler=[[0, 7]])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        accelerate(two_epochs)(loader)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (DataLoader(Noisy(IMAGES), 2), "Noisy is not a plain TensorDataset"),
        (DataLoader(TensorDataset(IMAGES), 2, collate_fn=len), "collate_fn"),
        (DataLoader(TensorDataset(IMAGES), None), "does not batch"),
        (DataLoader(TensorDataset(IMAGES), 2, num_workers=1), "worker processes"),
    ],
)
def test_other_loaders_are_left_alone_and_the_report_says_why(both, loader, reason):
    assert_close(*both(two_epochs, loader), atol=0, rtol=0)
    fast = accelerate(lambda loader: None)
    fast(loader)
    assert reason in fast.report.skipped["loader"]
