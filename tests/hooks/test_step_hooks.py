import contextlib

import pytest
import torch
from chains import installed


@pytest.fixture
def events():
    found = []

    @contextlib.contextmanager
    def wrapper(optimizer, has_closure):
        found.append("closure" if has_closure else "begin")
        try:
            yield
        finally:
            found.append("end")

    with installed("steps", wrapper):
        yield found


def parameters():
    return [torch.ones(1, requires_grad=True)]


def test_a_closure_is_noticed_by_position_and_by_keyword(events):
    optimizer = torch.optim.SGD(parameters())
    optimizer.step(None)
    optimizer.step(lambda: 0)
    optimizer.step(closure=lambda: 0)
    assert events == ["begin", "end", "closure", "end", "closure", "end"]


def test_a_step_that_calls_its_parents_is_one_step(events):
    class Child(torch.optim.SGD):
        def step(self):
            super().step()
            events.append("child")

    torch.optim.SGD(parameters())  # makes the parent's own step run hooks too
    Child(parameters()).step()
    assert events == ["begin", "child", "end"]


def test_a_step_that_raised_is_closed_before_the_next_begins(events):
    optimizer = torch.optim.SGD(parameters())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert events == ["closure", "end", "begin", "end"]


def test_a_scheduler_still_sees_the_step(events, recwarn):
    optimizer = torch.optim.SGD(parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    scheduler.step()
    assert events == ["begin", "end"]
    assert not recwarn
