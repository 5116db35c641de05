import collections
import dataclasses
import functools
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from nano_accel.config.flags import Config
from nano_accel.engine import discover
from nano_accel.engine.job import Job

NAMED, NOT_NAMED = nn.Linear(1, 1), nn.Linear(1, 1)


def found(function, *args, **kwargs):
    return Job(Config(), discover.objects(discover.roots(function, args, kwargs))).objects


def anything(*args, **kwargs):
    return args, kwargs


@dataclasses.dataclass(slots=True)
class Holder:
    held: object

    def train(self):
        return self.held


@pytest.fixture
def trio():
    model = nn.Sequential(nn.Linear(1, 1))
    return [model, torch.optim.SGD(model.parameters()), DataLoader([1])]


@pytest.mark.parametrize(
    "find",
    [
        lambda trio: found(anything, *trio),
        lambda trio: found(anything, **dict(zip("abc", trio, strict=True))),
        lambda trio: found(anything, {"parts": [tuple(trio)]}),
        lambda trio: found(anything, Holder(trio)),
        lambda trio: found(anything, types.SimpleNamespace(parts=collections.deque(trio))),
        lambda trio: found(Holder(trio).train),
        lambda trio: found(functools.partial(anything, trio)),
        lambda trio: found(lambda: trio),
        lambda trio: found(lambda parts=trio: None),
        lambda trio: found(anything, trio, trio, trio[0][0]),
        lambda trio: found(lambda: None, trio, "the call itself will refuse these"),
    ],
)
def test_each_object_is_found_once_however_it_arrives(trio, find):
    assert find(trio) == trio


def test_only_the_globals_that_the_code_names_are_found():
    def inner():
        return NAMED

    assert found(lambda: inner()) == [NAMED]


def test_a_module_without_parameters_is_not_a_model():
    assert found(anything, nn.MSELoss(), NOT_NAMED) == [NOT_NAMED]


def test_a_model_that_keeps_its_own_optimizer_and_loader(trio):
    model, model.optimizer, model.loader = trio
    assert found(anything, model) == trio


def test_a_cycle_ends(trio):
    loop = [trio]
    loop.append(loop)
    assert found(anything, loop) == trio


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset, collections.deque])
def test_a_long_container_is_data_and_is_not_searched(kind):
    assert found(anything, kind([NOT_NAMED, *range(5000)])) == []
