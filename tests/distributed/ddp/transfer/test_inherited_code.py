"""What a class inherits from the user's modules is as it is in the caller, not as imported."""

import inheriting
import pytest
from every_worker import in_workers
from inheriting import Awaited, Made, Net, Pair, WideRow


class Local(Net):
    __qualname__ = "not importable"


@pytest.mark.parametrize(
    "read",
    [
        lambda: Net().method(),
        lambda: Local().method(),
        lambda: Net().value,
        lambda: Net[0],
        lambda: Made().scale,
        lambda: WideRow().scaled(),
        lambda: Pair(1, 2).method(),
        lambda: Awaited().method(),
    ],
)
def test_inherited_code_sees_a_changed_global_for_one_call(read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(inheriting, "SCALE", 3)
        assert in_workers(read)() == 3
    assert in_workers(lambda: vars(inheriting)["SCALE"])() == 1


def test_a_sentinel_is_the_one_that_an_inherited_method_knows():
    assert in_workers(lambda net, gain: net.has_default(gain))(Net(), inheriting.AUTO)


def test_what_an_inherited_method_changes_is_sent_and_written_back(monkeypatch):
    monkeypatch.setattr(inheriting, "calls", 5)
    monkeypatch.setattr(inheriting.Root, "offset", 7)
    in_workers(lambda net: net.count())(Net())
    assert (inheriting.calls, Net.offset) == (6, 8)
