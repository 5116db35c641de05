"""The zoo gives plain's result when its first steps are learned."""

import oracle
import pytest
import torch
from zoo import LOOPS

from nano_accel.capture import steps


@pytest.mark.parametrize("name", LOOPS)
def test_it_gives_the_plain_result(name):
    oracle.check(LOOPS[name], 1, dtype=torch.float32, tolerance=2e-4)


@pytest.mark.parametrize("name", LOOPS)
def test_so_it_does_in_float64_and_to_many_more_digits(name, monkeypatch):
    """There PyTorch's operators compute, so this holds the capture and the memory to 1e-9."""
    monkeypatch.setattr(steps, "_DTYPES", {torch.float64})
    oracle.check(LOOPS[name], 1)


def test_a_good_part_of_it_has_plans():
    reports = (
        oracle.check(make, 1, dtype=torch.float32, tolerance=2e-4) for make in LOOPS.values()
    )
    assert sum(each.uses.get("plans", 0) > 1 for each in reports) > len(LOOPS) // 4
