"""The studies' simple models give plain's result, each worker computing only its share."""

import functools

import oracle
import pytest
import torch
from torch.utils.data import TensorDataset

from benchmarks.jobs import data, simple
from nano_accel import accelerate

# In float64 it takes a minute.
NAMES = [pytest.param(n, marks=[pytest.mark.slow] * (n == "gpt")) for n in simple.NAMES]


def build(name):
    model, optimizer, loader = simple.build(name, steps=5)
    if isinstance(loader.dataset, TensorDataset):
        loader.dataset.tensors = [
            t.double() if t.is_floating_point() else t for t in loader.dataset.tensors
        ]
    return model, optimizer, loader


def outcome(name, train):
    with oracle.seeded():
        model, optimizer, loader = build(name)
        assert next(model.parameters()).dtype is torch.float64
        return train(model, optimizer, loader)["losses"], model.state_dict()


@functools.cache
def plain(name):
    return outcome(name, simple.train)


@pytest.fixture(autouse=True)
def needs_images():
    try:
        data.fashion_mnist("t10k")
    except FileNotFoundError:
        pytest.skip("Install Debian's dataset-fashion-mnist, or set FASHION_MNIST_DIR.")


@pytest.mark.parametrize("name", NAMES)
def test_one_process(name):
    oracle.assert_same(outcome(name, accelerate(simple.train)), plain(name))


@pytest.mark.parametrize("name", NAMES)
def test_several_processes(name, workers):
    train = accelerate(simple.train, num_processes=workers, disable="tuning")
    oracle.assert_same(outcome(name, train), plain(name))
    oracle.assert_shared(train.report, workers)
    (calls,) = train.report.models.values()
    assert (calls.shared, calls.whole, calls.largest_batch) == (5, 0, simple.BATCH[name])
