import pytest

from nano_accel.capture import learning, steps


@pytest.fixture(autouse=True)
def plans_at_once(kernels, monkeypatch):
    """The first step is learned, and a plan is kept whatever its operators are."""
    monkeypatch.setattr(steps, "_FIRST_WAIT", 0)
    monkeypatch.setattr(learning, "_NODES_FOR_AN_OPERATOR", 0)
