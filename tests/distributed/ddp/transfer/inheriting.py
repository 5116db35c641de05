"""A user's module, which workers import: each class here is reached only through a subclass."""

import abc
import collections
import typing

import torch

SCALE, AUTO = 1, object()
calls = 0


class Counting(type):
    def __call__(cls):
        made = super().__call__()
        made.scale = SCALE
        return made


class Root:
    offset = 0

    def method(self):
        return SCALE

    def has_default(self, gain):
        return gain is AUTO

    def count(self):
        global calls
        calls += 1
        Root.offset += 1


class Parent(Root):
    pass


class Mixin(abc.ABC):  # noqa: B024
    def __class_getitem__(cls, item):
        return SCALE

    @property
    def value(self):
        return SCALE


class Net(Mixin, Parent):
    pass


class Made(metaclass=Counting):
    pass


class Row(typing.NamedTuple):
    size: int = 1

    def scaled(self):
        return self.size * SCALE


class WideRow(Row):
    pass


class Pair(collections.namedtuple("Pair", "first second"), Root):
    """Its name hides that of its base."""


class Awaited(torch.futures.Future, Root):
    """Its metaclass can't be imported."""
