import collections
import random
import types

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nano_accel.system import snapshot
from nano_accel.system.snapshot import Absent, Names, Snapshot


class Slotted:
    __slots__ = ("first", "second")


class World:
    """One object of each kind that a snapshot knows."""

    def __init__(self):
        self.list, self.set, self.bytes = [1], {1}, bytearray(b"a")
        self.queue = collections.deque([1], maxlen=2)
        self.counter, self.ordered = collections.Counter(a=1), collections.OrderedDict(a=1, b=2)
        self.instance, self.slotted = types.SimpleNamespace(a=1), Slotted()
        self.slotted.first = 1
        self.cls, self.cell = type("Local", (), {"a": 1}), types.CellType(1)
        self.names = Names({"a": 1}, ("a", "b"))
        self.weight = nn.Parameter(torch.zeros(2))

    def __repr__(self):
        slots = [getattr(self.slotted, name, None) for name in Slotted.__slots__]
        simple = [self.list, sorted(self.set), self.bytes, self.queue, self.counter, self.ordered]
        named = [vars(self.instance), self.names.namespace]
        return repr(
            (
                simple,
                [sorted(each.items()) for each in named],
                slots,
                [getattr(self.cls, name, None) for name in "ab"],
                self.cell == types.CellType() or self.cell.cell_contents,
                (self.weight, self.weight.grad),
            )
        )


EDITS = [
    "list.append(2)",
    "set.add(2)",
    "bytes.append(98)",
    "queue.append(2)",
    "counter.update('ab')",
    "ordered.move_to_end('a')",
    "instance.b = 2",
    "instance.__dict__.pop('a', None)",
    "slotted.first = 2",
    "slotted.second = 2",
    "cls.a = 2",
    "cls.b = 2",
    "cell.cell_contents = 2",
    "names.namespace['b'] = 2",
    "names.namespace.pop('a', None)",
    "weight.data = weight.data + 1",
    "weight.grad = weight.data + 2",
    "weight.requires_grad = False",
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(EDITS), max_size=6))
def test_any_edits_can_be_undone_and_then_repeated(edits):
    world = World()
    before, taken = repr(world), Snapshot(vars(world).values())
    for edit in edits:
        exec(edit, dict(vars(world)))
    after = repr(world)
    changes = taken.changes()
    taken.restore()
    assert repr(world) == before
    assert bool(changes) == bool(edits)
    assert taken.changes() == []
    for change in changes:
        snapshot.write(change.owner, change.aspect, change.new)
    assert repr(world) == after


def test_a_change_names_only_the_attributes_that_changed():
    instance = types.SimpleNamespace(same=1, gone=2)
    taken = Snapshot([instance])
    instance.new = vars(instance).pop("gone")
    (change,) = taken.changes()
    assert change.new == {"gone": Absent.ABSENT, "new": 2}


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(0), lambda generator: generator.random()),
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator).item()),
        (numpy.random.RandomState(0), lambda generator: generator.normal()),
        (numpy.random.PCG64(0), lambda generator: generator.random_raw()),
        (numpy.random.MT19937(0), lambda generator: generator.random_raw()),
    ],
)
def test_a_generator_is_wound_back(generator, draw):
    taken = Snapshot([generator])
    assert taken.changes() == []
    first = draw(generator)
    taken.restore()
    assert draw(generator) == first


def test_a_lazy_parameter_becomes_lazy_again():
    layer = nn.LazyLinear(2, bias=False)
    taken = Snapshot([layer.weight])
    layer.weight.materialize((2, 3))
    taken.restore()
    assert nn.parameter.is_lazy(layer.weight)


def test_the_contents_of_a_tensor_are_not_watched():
    tensor = torch.zeros(2)
    taken = Snapshot([tensor])
    tensor.add_(1)
    assert taken.changes() == []


def test_a_generator_that_has_no_state_is_left_alone():
    assert Snapshot([random.SystemRandom()]).changes() == []


def test_a_gradient_comes_back_with_data_of_another_shape_or_dtype():
    weight = nn.Parameter(torch.zeros(2))
    grad = weight.grad = torch.ones(2)
    taken = Snapshot([weight])
    weight.grad, weight.data = None, torch.zeros(3, dtype=torch.float64)
    weight.sum().backward()
    taken.restore()
    assert weight.grad is grad
    assert weight.dtype is torch.float32
