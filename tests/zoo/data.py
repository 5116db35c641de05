"""Ways in which people feed a loop."""

import collections
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from zoo.parts import batches, classify, descend, mlp, samples, sgd


def weighted_sampler():
    sampler = data.WeightedRandomSampler(torch.rand(29), 21)
    return classify(mlp(), data.DataLoader(samples(), 8, sampler=sampler))


def batch_sampler_of_uneven_sizes():
    groups = [[0, 5, 9, 2, 1], [3, 4], [6, 7, 8, 10, 11, 12, 13]]
    return classify(mlp(), data.DataLoader(samples(), batch_sampler=groups))


def collate_function_that_mixes_samples():
    def mix(pairs):
        x, y = data.default_collate(pairs)
        return x + np.random.beta(1, 1) * x.roll(1, 0), y

    return classify(mlp(), batches(collate_fn=mix))


def loader_with_its_own_generator():
    generator = torch.Generator().manual_seed(5)
    function, *args = classify(mlp(), batches(generator=generator))
    return (lambda generator, *args: function(*args)), generator, *args


class _Noisy(data.Dataset):
    def __init__(self):
        self.samples = samples()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x, y = self.samples[index]
        return x + torch.randn(6) * random.random(), y


def loader_processes_that_augment():
    return classify(mlp(), data.DataLoader(_Noisy(), 8, shuffle=True, num_workers=2))


class _Doubling(data.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def loader_subclass():
    return classify(mlp(), _Doubling(samples(), 8, shuffle=True))


class _Stream(data.IterableDataset):
    def __iter__(self):
        return ((torch.randn(6), index % 3) for index in range(21))


def stream_of_unknown_length():
    return classify(mlp(), data.DataLoader(_Stream(), 8))


_Pair = collections.namedtuple("_Pair", "left right")


class _OfRecords(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 3)

    def forward(self, batch):
        return _Pair(self.out(batch["pair"].left), batch["pair"].right)


def records_with_strings_beside_tensors():
    def train(model, optimizer, loader):
        names = []
        for batch in loader:
            descend(optimizer, F.cross_entropy(*model(batch)))
            names += batch["name"]
        return names

    rows = [
        collections.UserDict(pair=_Pair(*pair), name=f"row {index}")
        for index, pair in enumerate(samples())
    ]
    model = _OfRecords()
    return train, model, sgd(model), data.DataLoader(rows, 8, shuffle=True)


def list_of_batches():
    return classify(mlp(), list(batches()))


def tensors_sliced_by_hand():
    def train(model, optimizer, x, y):
        for chosen in np.array_split(np.random.permutation(len(x)), 4):
            descend(optimizer, F.cross_entropy(model(x[chosen]), y[chosen]))

    model = mlp()
    return train, model, sgd(model), *samples().tensors
