"""Short runs of the two benchmarks that check for leaks, hangs and torn models."""

import sys

import pytest

from benchmarks import scaling, soak
from benchmarks.soak_caller import STEPS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.slow
def test_the_first_calls_of_the_soak_end_as_their_faults_should(tmp_path, monkeypatch):
    monkeypatch.setattr(soak, "SHARED", tmp_path / "none")  # other tests' loaders use /dev/shm
    endings = [(e.plan.fault, e.how, e.wrong) for e in soak.soak(0, range(2), tmp_path)]
    assert endings == [("leave", "DivergenceError", []), ("raise", "ArithmeticError", [])]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"held": None}, "a torn model"),
        ({"named": 4}, "the error names step 4, but the objects hold step 5"),
        ({"raised": "KeyError"}, "it raised KeyError"),
        ({"raised": None}, "it returned after 5 steps"),
        ({"raised": None, "held": STEPS, "named": None, "warned": ["lost"]}, "it warned: lost"),
    ],
)
def test_the_soak_notices_each_wrong_ending(change, complaint):
    plan = soak.plan(0, 0)._replace(fault="kill")
    right = {"raised": "WorkerError", "held": 5, "named": 5, "warned": []}
    assert list(soak.complaints(plan, right)) == []
    assert list(soak.complaints(plan, right | change)) == [complaint]


def test_a_dataset_is_copied_once_for_all_the_workers_and_that_copy_is_counted():
    (figure,) = scaling.shared_dataset(workers=2, megabytes=256)
    assert 0.9 < figure.value < 1.5
