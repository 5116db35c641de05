import collections.abc
import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler
from torch.utils.data._utils.collate import default_collate_fn_map

from nano_accel import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize|nested)")

IMAGES = torch.arange(7 * 24.0).view(7, 2, 3, 4)
ROWS = [4, 0, 0, 2, 6]
INDICES = {
    "list": ROWS,
    "range": range(1, 7),
    "tensor": torch.tensor(ROWS),
    "scalar tensors": list(torch.tensor(ROWS, dtype=torch.int32)),
    "array": np.array(ROWS),
    "negative": [-1, 2, -3],
    "past the end": [0, 7],
    "huge": [0, 2**70],
    "column": torch.tensor(ROWS)[:, None],
    "array column": np.array(ROWS)[:, None],
    "lists": [[0, 1], [2, 3]],
    "bools": torch.tensor([True, True, False]),
    "a bool among integers": [True, 2, 3],
    "bytes": torch.tensor([1, 1, 1], dtype=torch.uint8),
    "floats": torch.tensor([1.0, 2.0]),
    "dict": dict(enumerate(ROWS)),
}
COLUMNS = {
    "labels": lambda x: x[:, 0, 0, 0].long(),
    "flags": lambda x: x > 9,
    "half": lambda x: x.half(),
    "unsigned": lambda x: x[:, 0, 0, 0].to(torch.uint16),
    "conjugate": lambda x: (x * 1j).conj(),
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "pixels": lambda x: x[:, :, :1, :1].to(memory_format=torch.channels_last),
    "clips": lambda x: x.view(7, 2, 2, 3, 2),
    "channels-last clips": lambda x: x.view(7, 2, 2, 3, 2).permute(0, 1, 4, 2, 3),
    "grey clips": lambda x: x.view(7, 2, 4, 3, 1).permute(0, 1, 4, 2, 3),
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand_as(x),
    "empty": lambda x: x[:, :0],
    "learned": lambda x: x.clone().requires_grad_(),
    "quantized": lambda x: torch.quantize_per_channel(
        x, torch.ones(7), torch.zeros(7), 0, torch.qint8
    ),
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
}
CONTEXTS = {
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


def two_epochs(loader):
    return [*loader, *loader]


def described(tensor):
    values = tensor.dequantize() if tensor.is_quantized else tensor
    kind = (
        tensor.dtype,
        tensor.device,
        tensor.is_conj(),
        tensor.is_inference(),
        type(tensor.grad_fn),
    )
    return kind, tensor.shape, tensor.stride(), None if tensor.is_meta else values.tolist()


def outcome(loader, context=contextlib.nullcontext):
    try:
        with context():
            batches = two_epochs(loader)
    except Exception as error:
        return type(error), str(error)
    return [(type(batch), [*map(described, batch)]) for batch in batches]


def assert_plain(function, *args):
    torch.manual_seed(1)
    expected = function(*args), torch.rand(()).item()
    torch.manual_seed(1)
    assert (accelerate(function)(*args), torch.rand(()).item()) == expected


@settings(max_examples=300)
@given(
    subsets=st.lists(st.sampled_from(list(INDICES)), max_size=2),
    columns=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=2),
    batch_size=st.integers(1, 8),
    order=st.sampled_from(["given", "shuffled", "weighted"]),
    drop_last=st.booleans(),
    context=st.sampled_from(list(CONTEXTS)),
)
def test_batches_and_errors_are_plain(subsets, columns, batch_size, order, drop_last, context):
    data = TensorDataset(*(COLUMNS[name](IMAGES) for name in columns))
    for name in subsets:
        data = Subset(data, INDICES[name])
    sampler = WeightedRandomSampler(range(1, len(data) + 1), 9) if order == "weighted" else None
    loader = DataLoader(data, batch_size, order == "shuffled", sampler, drop_last=drop_last)
    assert_plain(outcome, loader, CONTEXTS[context])


@pytest.mark.parametrize("name", COLUMNS)
def test_each_kind_of_tensor_gives_plain_batches(name):
    assert_plain(outcome, DataLoader(TensorDataset(COLUMNS[name](IMAGES)), 3))


@pytest.mark.parametrize("name", INDICES)
def test_each_kind_of_index_gives_plain_batches(name):
    data = TensorDataset(IMAGES)
    assert_plain(outcome, DataLoader(Subset(data, INDICES[name]), 3))
    assert_plain(outcome, DataLoader(data, batch_sampler=[INDICES[name]]))


def test_a_batch_of_indices_may_be_an_iterator():
    data = Subset(TensorDataset(IMAGES), [-1, 2])
    assert_plain(lambda: outcome(DataLoader(data, batch_sampler=[iter([0, 1])])))


@pytest.mark.parametrize("kind", [torch.Tensor, tuple, collections.abc.Sequence])
def test_the_collate_table_may_change_even_within_an_epoch(kind):
    def read():
        batches = iter(DataLoader(TensorDataset(IMAGES), 3))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
            return repr(list(batches))

    assert_plain(read)


def test_a_patched_tensor_dataset_is_read_sample_by_sample(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda data, row: (-data.tensors[0][row],))
    assert_plain(outcome, DataLoader(TensorDataset(IMAGES), 3))


@pytest.mark.parametrize("name", ["list", "range", "tensor", "scalar tensors", "array"])
@pytest.mark.parametrize("column", ["labels", "channels last", "clips"])
def test_usual_batches_are_not_stacked_from_samples(monkeypatch, name, column):
    loader = DataLoader(Subset(TensorDataset(COLUMNS[column](IMAGES)), INDICES[name]), 4)
    expected = list(loader)
    monkeypatch.setattr(torch, "stack", lambda *args, **kwargs: pytest.fail("stacked"))
    assert_close(accelerate(lambda: list(loader))(), expected)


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


class Own(DataLoader):
    def _get_iterator(self):
        return iter([[torch.ones(1)]])


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (Own(TensorDataset(IMAGES), 2), "its own iterator"),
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
