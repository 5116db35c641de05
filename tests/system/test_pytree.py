import collections
import dataclasses
import gc
import types
import weakref

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel.system import pytree

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


def branches(inner):
    lists = st.lists(inner, max_size=3)
    dicts = st.dictionaries(st.sampled_from("abc"), inner, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        dicts,
        dicts.map(collections.UserDict),
        dicts.map(collections.OrderedDict),
        dicts.map(lambda items: collections.defaultdict(list, items)),
        st.builds(Pair, inner, inner),
        st.builds(Record, inner),
    )


TREES = st.recursive(st.just("text") | st.integers(1, 9).map(torch.tensor), branches, max_leaves=8)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(TREES)
def test_mapping_changes_every_tensor_and_keeps_the_types_and_the_original(tree):
    before = repr(tree)
    negated = pytree.map_tensors(torch.neg, tree)
    assert repr(negated) == before.replace("tensor(", "tensor(-")
    assert repr(tree) == before
    assert len(pytree.tensors(tree)) == before.count("tensor(")
    assert pytree.map_tensors(lambda tensor: tensor, tree) is tree


def test_a_branch_with_no_change_stays_the_same_object():
    names = ["a", "b"]
    assert pytree.map_tensors(torch.neg, (torch.ones(1), names))[1] is names


def test_torchs_own_named_tuples_are_rebuilt():
    assert pytree.map_tensors(torch.neg, torch.tensor([1, 5]).max(0)).values == -5


def test_instances_are_entered_only_when_asked_and_modules_never():
    holder = types.SimpleNamespace(value=torch.tensor(1), layer=torch.nn.Linear(1, 1))
    assert pytree.tensors(holder) == []
    changed = pytree.map_tensors(torch.neg, holder, objects=True)
    assert (changed.value, holder.value) == (-1, 1)
    assert changed.layer is holder.layer


def test_a_list_that_holds_itself_ends():
    loop = [torch.ones(1)]
    loop.append(loop)
    assert pytree.tensors(loop)[0] is loop[0]


def test_operands_are_found_in_lists_and_keywords():
    a, b, c = torch.arange(3)
    assert pytree.operands(([a, (b,)], 1), {"out": c, "mode": "x"}) == [a, b, c]


def test_a_walk_keeps_no_tensor_alive():
    tree = {"x": [torch.ones(1)]}
    gc.disable()
    try:
        found = weakref.ref(pytree.tensors(tree)[0])
        tree.clear()
        assert found() is None
    finally:
        gc.enable()
