"""`__getitems__` may look at its whole batch, so no worker may load a part of one."""

import time

import oracle
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


def padded(rows):
    return pad_sequence([torch.ones(1 + row % 8) for row in rows], batch_first=True)


def centred(rows):
    values = torch.tensor(rows, dtype=torch.float64)
    return values - values.mean()


class Slow(Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 48

    def __getitems__(self, rows):
        time.sleep(0.01 * len(rows))
        return [sample.clone() for sample in self.load(rows)]


@pytest.mark.parametrize("load", [padded, centred])
def test_a_slow_dataset_that_looks_at_its_whole_batch_gives_plain_data(load):
    oracle.check(lambda: (lambda loader: list(loader), DataLoader(Slow(load), 8)), 2, shared=False)
