import pytest

from benchmarks.studies import operators
from nano_accel.ops import catalog


@pytest.mark.usefixtures("kernels")
def test_every_operator_has_a_benchmark_that_reaches_our_kernels(capsys):
    assert {*operators.CASES} == {operator.name for operator in catalog.operators()}
    for operator in catalog.operators():
        for make in operators.CASES[operator.name].values():
            assert operator.candidates(*make()).native
    operators.main(["dropout"])
    assert "| dropout: 2048x256" in capsys.readouterr().out
