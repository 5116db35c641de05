import pickle
import random

import numpy as np
import pytest
import torch

from nano_accel.system import random_state

GENERATORS = {
    "torch": (torch.Generator(), lambda own: torch.randn(1, generator=own).item()),
    "python": (random.Random(), lambda own: own.gauss()),
    "numpy": (np.random.default_rng(), lambda own: own.normal()),
    "numpy's legacy": (np.random.RandomState(), lambda own: own.normal()),
    "bit generator": (np.random.MT19937(), lambda own: own.random_raw()),
    "global": (None, lambda _: (torch.rand(1).item(), random.random(), np.random.rand())),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_state_survives_pickling_and_gives_the_same_numbers_again(name):
    own, draw = GENERATORS[name]
    found = random_state.find([own])
    before = pickle.loads(pickle.dumps(random_state.get(found)))
    first = draw(own)
    assert not random_state.same(before, random_state.get(found))
    random_state.put(before, found)
    with random_state.kept([own]):
        assert draw(own) == first
    assert random_state.same(before, random_state.get(found))


def test_equal_states_pickle_alike_since_workers_compare_their_checksums():
    before = pickle.dumps(random_state.get())
    random_state.put(pickle.loads(before))
    assert pickle.dumps(random_state.get()) == before


def test_a_state_dict_has_the_form_of_format_1():
    own = np.random.default_rng()
    state = random_state.RandomState({"own": own}).state_dict()
    assert list(state) == ["torch", "python", "numpy", "0['own']"]
    assert torch.equal(state["torch"], torch.get_rng_state())
    assert state["python"][1].tolist() == list(random.getstate()[1])
    assert state["0['own']"] == own.bit_generator.state
