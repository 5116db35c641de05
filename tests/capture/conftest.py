import pytest

from nano_accel.capture import loop


@pytest.fixture(autouse=True)
def plans_at_once(kernels, monkeypatch):
    """The first step is learned, and a plan is kept however long it takes."""
    monkeypatch.setattr(loop, "_FIRST_WAIT", 0)
    monkeypatch.setattr(loop, "_TRIAL", 0)
