"""A short run of the benchmark that checks for leaks, hangs and torn models."""

import pytest

from benchmarks.studies import soak
from benchmarks.studies.soak_caller import STEPS

pytestmark = pytest.mark.linux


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
