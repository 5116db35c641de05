"""Every loop in the zoo gives plain's result, with its work really shared."""

import itertools

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import LOOPS
from zoo.parts import ConvNet, batches, classify

from nano_accel.passes.built_in import BUILT_IN


@pytest.mark.parametrize("name", LOOPS)
def test_one_process_gives_the_plain_result(name):
    oracle.check(LOOPS[name], 1, channels_last=True)


@pytest.mark.parametrize("name", LOOPS)
def test_workers_give_the_plain_result(name, workers):
    oracle.check(LOOPS[name], workers)


# The others change the result or don't act in float64, and have their own tests.
PAIRED = "allocator precision shard_embeddings channels_last fused loader timing"


class ForEveryPass(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(11, 4), nn.Conv2d(2, 3, 2)
        self.wide, self.out = nn.Parameter(torch.randn(1 << 13)), nn.Linear(18, 3)

    def forward(self, ids):
        return self.out(self.convolution(self.table(ids)).flatten(1) * self.wide[:18])


@pytest.mark.parametrize("pair", [*itertools.combinations(PAIRED.split(), 2)], ids="+".join)
def test_each_pair_of_passes_gives_the_plain_result(pair, workers):
    def make():
        data = TensorDataset(torch.randint(11, (35, 2, 3)), torch.randint(3, (35,)))
        return classify(ForEveryPass(), DataLoader(data, 7, shuffle=True))

    others = [each.name for each in BUILT_IN if each.name not in pair]
    flags = {"channels_last": True, "precision": 64, "shard_embeddings": True}
    report = oracle.check(make, workers, disable=others, **flags)
    assert set(report.applied) == set(pair)


@pytest.mark.parametrize("name", ["gan", "transformer_encoder_with_dropout"])
def test_float32_is_plain_up_to_rounding(name, workers):
    oracle.check(LOOPS[name], workers, dtype=torch.float32, tolerance=1e-3)


@settings(max_examples=15)
@given(count=st.integers(1, 40), size=st.integers(1, 12), drop_last=st.booleans())
def test_any_dataset_and_batch_size(count, size, drop_last, workers):
    def make():
        return classify(ConvNet(), batches(count, size, (2, 6, 6), drop_last=drop_last))

    is_large_enough = min(count, size) >= workers and not (drop_last and count < size)
    oracle.check(make, workers, shared=is_large_enough)
