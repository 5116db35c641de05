"""The zoo gives plain's result when its first steps are learned."""

import oracle
import pytest
import torch
from zoo import LOOPS


@pytest.mark.parametrize("name", LOOPS)
def test_it_gives_the_plain_result(name):
    oracle.check(LOOPS[name], 1, dtype=torch.float32, tolerance=2e-4)


def test_a_good_part_of_it_has_plans():
    reports = (
        oracle.check(make, 1, dtype=torch.float32, tolerance=2e-4) for make in LOOPS.values()
    )
    assert sum(each.uses.get("plans", 0) > 1 for each in reports) > len(LOOPS) // 4
