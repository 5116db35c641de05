"""Objects whose state is in native code: pandas' block managers, and NumPy's seed sequences."""

import types

import numpy as np
import pytest
from every_worker import in_workers

from nano_accel import NanoAccelWarning

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = None


def test_a_changed_one_is_replaced_under_each_name_and_an_unchanged_one_stays(monkeypatch):
    @in_workers
    def spawn(run):
        SEEDS.spawn(2)
        run.seeds.spawn(1)
        return run.seeds, run.unused

    seeds, unused = np.random.SeedSequence(1), np.random.SeedSequence(2)
    monkeypatch.setitem(globals(), "SEEDS", seeds)
    run = types.SimpleNamespace(seeds=seeds, unused=unused)
    changed, same = spawn(run)
    assert changed is run.seeds is SEEDS and SEEDS.n_children_spawned == 3
    assert same is run.unused is unused


def test_a_changed_one_without_a_name_is_warned_of():
    seeds = np.random.SeedSequence(1)
    with pytest.warns(NanoAccelWarning, match="changed argument 'seeds', a SeedSequence"):
        assert in_workers(lambda seeds: seeds.spawn(1) and seeds)(seeds) is seeds


@pytest.mark.parametrize(
    "change",
    [
        "frame['predicted'] = frame.a * 2",
        "frame.insert(1, 'predicted', 5)",
        "frame['a'] = list('abcd')",
        "del frame['a']",
        "frame.loc['k', ['a', 'text', 'kind']] = 9.0, 'q', 'b'",
        "frame.loc['new'] = frame.loc['k']",
        "frame.index = [4, 5, 6, 7]",
        "frame.columns = list('ABCD')",
        "frame.attrs['epoch'] = 3",
        "frame.loc['k'], frame.describe(), frame.to_numpy()",
    ],
)
def test_a_data_frame_changes_as_in_the_plain_call(change):
    pandas = pytest.importorskip("pandas")

    def run(frame):
        exec(change, {"frame": frame})

    def make():
        columns = {"a": [1.0, 2, 3, 4], "b": 0.0, "text": [*"wxyz"]}
        return pandas.DataFrame({**columns, "kind": pandas.Categorical([*"aabb"])}, [*"klmn"])

    ours, plain = make(), make()
    in_workers(run)(ours)
    run(plain)
    ours["later"] = plain["later"] = 1
    pandas.testing.assert_frame_equal(ours, plain)
    assert ours.attrs == plain.attrs
