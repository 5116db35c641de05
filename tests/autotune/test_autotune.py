import gc
import itertools
import json
import os
import subprocess
import sys
import types

import oracle
import pytest
import torch
import torch.nn.functional as F
from every_worker import in_workers
from threads import using
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from nano_accel import accelerate, all_gather, autotune
from nano_accel.autotune import Tuner, cache, contention, timer
from nano_accel.distributed.split import team
from nano_accel.distributed.split.split_calls import AgainstOneProcess
from nano_accel.engine import execute, process_count
from nano_accel.ops import arithmetic, convolution
from nano_accel.passes import dry_run
from nano_accel.system import cpus, native_library
from nano_accel.system.patching import patched


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_remembered", {})


class Net(nn.Module):
    """Large enough to be tuned, and it leaves every kind of trace."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3, padding=1)
        self.norm, self.out, self.calls = nn.BatchNorm2d(32), nn.Linear(32 * 49, 256), 0

    def forward(self, x):
        self.calls += 1
        x = F.max_pool2d(self.norm(self.conv(self.stem(x))).tanh(), 2)
        return self.out(F.dropout(x.flatten(1), 0.1))


def train(model, optimizer, loader, log):
    log.append("called")
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def make():
    model, data = Net(), TensorDataset(torch.randn(128, 3, 16, 16), torch.randint(9, (128,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return train, model, optimizer, DataLoader(data, 64, shuffle=True), []


def outcome(**flags):
    return oracle.outcome(make, accelerate(**flags), torch.float32)


def test_tuning_leaves_no_trace_and_a_cached_choice_repeats_bit_for_bit(monkeypatch):
    monkeypatch.setattr(convolution, "_FEWEST_TIMED_MACS", 0)
    report = oracle.check(make, 1, dtype=torch.float32, tolerance=1e-4)
    assert {"conv", "linear"} <= {key.split()[0] for key in report.tuned}
    first, _ = outcome()
    monkeypatch.setattr(timer, "times", None)
    second, again = outcome()
    oracle.assert_same(first, second, 0)
    assert again.report.tuned == report.tuned


def test_tuning_and_training_free_tensors_and_datasets_without_the_collector():
    def in_cycles():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        kinds = [type(each) for each in gc.garbage]
        gc.garbage.clear()
        return [kind for kind in kinds if issubclass(kind, (torch.Tensor, Dataset))]

    @accelerate
    def epoch(model, optimizer, loader):
        gc.collect()
        gc.disable()
        try:
            train(model, optimizer, DataLoader(TensorDataset(*loader.dataset.tensors), 64), [])
            return in_cycles()
        finally:
            gc.enable()

    assert epoch(*make()[1:4]) == []
    assert epoch.report.tuned


def test_the_parts_of_multi_head_attention_are_tuned():
    layer, x = nn.MultiheadAttention(128, 2), torch.randn(64, 16, 128)
    fast = accelerate(lambda: layer(x, x, x, need_weights=False)[0], disable=["graph", "blas"])
    torch.testing.assert_close(fast(), fast.__wrapped__(), atol=1e-5, rtol=0)
    kinds = {key.split()[0] for key in fast.report.tuned}
    assert kinds == {"linear", "zeros", "attention"}


def test_a_cold_cache_gives_what_the_warm_one_will():
    oracle.assert_same(outcome()[0], outcome()[0], 0)


def choose_own_rank(model=nn.Linear(1, 1), key="rank"):  # noqa: B008
    job = execute.current().job
    return all_gather(job.tuner.choose(key, ["none", "0", "1"], lambda: str(job.rank)))


def test_workers_make_one_choice():
    first, second = in_workers(choose_own_rank)()
    assert first == second != "none"


def test_workers_without_a_cache_follow_worker_0_from_the_next_call(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    fast = in_workers(choose_own_rank)
    assert [fast(), fast()] == [["none", "none"], ["0", "0"]]


@pytest.mark.linux
def test_a_folder_that_others_can_write_is_not_used():
    cache.folder().chmod(0o777)
    assert cache.folder() is None
    assert cache.publish("key", "first") == cache.publish("key", "second") == "first"


def test_stored_choices_replace_this_machines_own_but_another_machines_do_not():
    cache.publish("key", "old")
    stored = {**autotune.choices(), "key": "new", "../odd|key": "kept"}
    autotune.adopt({**stored, "machine": "another"})
    assert cache.look_up("key") == "old"
    autotune.adopt(stored)
    assert autotune.choices() == {"machine": cache.machine(), "key": "new", "../odd|key": "kept"}


def kept(pattern="*.json"):
    return dict(json.loads(file.read_text()) for file in cache.folder().glob(pattern))


def test_a_choice_that_a_power_cut_has_emptied_is_made_again():
    cache.publish("key", "old")
    (file,) = cache.folder().glob("*.json")
    file.write_bytes(b"")
    assert cache.look_up("key") is None
    assert cache.publish("key", "new") == "new" and kept() == {"key": "new"}


def chosen(measured, options=("plain", "slow", "fast")):
    tuner = Tuner()
    with tuner.measuring():
        return tuner.choose("key", options, lambda: measured)


def test_a_new_candidate_is_measured():
    assert chosen("slow", ["plain", "slow"]) == chosen("plain", ["plain", "slow"]) == "slow"
    assert chosen("fast") == "fast"


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("change", ["version", "variant", "missing"])
def test_a_choice_holds_only_for_the_library_that_it_was_measured_with(change, monkeypatch):
    with monkeypatch.context() as patch:
        if change == "missing":
            patch.setattr(native_library, "_load", lambda: "it was not built")
        else:
            patch.setattr(native_library.loaded(), change, "another")
        assert chosen("plain") == "plain"
    assert chosen("fast") == "fast"


ON_A_BUSY_MACHINE = """
import sys
from nano_accel.system.patching import patched
from nano_accel.autotune import Tuner, contention

contention.Watch.was_busy = lambda watch: True
tuner = Tuner()
with tuner.measuring():
    print(tuner.choose("key", ["plain", "slow", "fast"], lambda: "slow"), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_busy_machines_choice_ends_with_its_process(is_killed):
    command, pipe = [sys.executable, "-c", ON_A_BUSY_MACHINE], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout.readline() == "slow\n"
        assert "slow" in autotune.choices().values()
        if is_killed:
            process.kill()
    assert chosen("fast") == "fast"
    assert "slow" not in kept("**/*.json").values()


def test_a_busy_machines_choice_stays_provisional_through_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(contention.Watch, "was_busy", lambda watch: True)
    assert chosen("slow") == chosen("fast") == "slow"
    stored = autotune.choices()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "later"))
    autotune.adopt(stored)
    assert chosen("fast") == "slow"
    assert not kept()


@pytest.mark.parametrize("busy_ranks", [{0}, {0, 1}])
def test_workers_make_one_choice_on_a_busy_machine(busy_ranks):
    def choose(model):
        is_busy = execute.current().job.rank in busy_ranks
        with patched(contention.Watch, "was_busy", lambda watch: is_busy):
            return choose_own_rank(key="busy rank")

    first, second = in_workers(choose)(nn.Linear(1, 1))
    assert first == second != "none"
    assert ("busy rank" in "".join(kept())) == (int(first) not in busy_ranks)


@pytest.mark.parametrize(
    ("waited", "worker_ran", "is_busy"), [(0.1, 0, False), (0.5, 0, True), (0.5, 0.5, False)]
)
@pytest.mark.linux
def test_waiting_is_busy_unless_our_own_workers_had_the_core(
    waited, worker_ran, is_busy, monkeypatch
):
    now, worker = [0.0], os.getppid()
    times = {os.getpid(): (1 - waited, waited), worker: (worker_ran, 0)}

    def thread_times(pid):
        return {pid: contention._Times(*(now[0] * each for each in times.get(pid, (0, 0))))}

    monkeypatch.setattr(contention, "_thread_times", thread_times)
    monkeypatch.setattr(contention, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    with using(1):
        watch = contention.Watch([worker])
        now[0] = 1.0
        assert watch.was_busy() == is_busy


def test_ways_are_timed_by_the_wall_clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert timer.times({"idle": lambda: None}) == {"idle": 1}


def test_the_releases_stored_choices_load_and_are_measured_again():
    autotune.adopt({"machine": "9c1185a5c5e9fc54", "key, 2 threads": "slow"})
    assert autotune.choices() == {"machine": cache.machine()}


@pytest.mark.parametrize(("other", "fastest"), [(0.995, "first"), (0.9, "other")])
def test_the_first_way_wins_a_close_race(other, fastest, monkeypatch):
    monkeypatch.setattr(timer, "times", lambda *_: {"first": 1.0, "other": other})
    ways = dict.fromkeys(("first", "other"))
    assert timer.fastest(ways) == fastest
    assert timer.fastest(ways, favoured=["other"]) == "other"


@pytest.mark.parametrize(("ours", "is_short"), [(1.0, True), (1.2, False)])
def test_a_race_ends_after_one_round_unless_the_favourite_is_behind(ours, is_short, monkeypatch):
    spent = []
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    ways = {"theirs": lambda: spent.append(1.0), "ours": lambda: spent.append(ours)}
    assert timer.fastest(ways, 1.1, ["ours"]) == ("ours" if is_short else "theirs")
    assert len(spent) == (4 if is_short else 6)


def favour(monkeypatch, seconds):
    """Rehearsals really run, but report these times."""
    real = dry_run.times
    monkeypatch.setattr(dry_run, "times", lambda *a: real(*a) and seconds(*a))


def test_auto_precision_avoids_emulation_and_leaves_float64_alone(monkeypatch):
    monkeypatch.setattr(arithmetic, "fast_here", lambda: ("int16",))
    assert "of its own" in oracle.check(make, 1, precision="auto").skipped["precision"]
    monkeypatch.setattr(arithmetic, "fast_here", tuple)
    assert "neither bf16 nor" in outcome(precision="auto")[1].report.skipped["precision"]


several_cores = pytest.mark.skipif(len(cpus.assign(1, None)[0]) < 2, reason="there is one core")


@several_cores
@pytest.mark.parametrize(("half_batch", "count"), [(1.0, 2), (9.5, 1)])
def test_auto_takes_more_processes_only_where_they_gain(half_batch, count, monkeypatch):
    favour(monkeypatch, lambda _, args, *a: {"": {64: 10.0, 32: half_batch}.get(len(args[0]), 99)})
    report = oracle.check(make, "auto", shared=False)
    assert report.num_processes == count
    assert report.tuned["num_processes"] == f"{count}; measured once, and cached"


class Counting(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return {"x": torch.randn(3)}


@several_cores
def test_auto_is_one_process_where_the_model_cant_be_tried(monkeypatch):
    def make():
        def run(model, loader, data):
            return [model(batch["x"]) for batch in loader]

        data = Counting()
        return run, nn.Linear(3, 1), DataLoader(data, 4), data

    report = oracle.check(make, "auto", shared=False)
    assert report.tuned["num_processes"].startswith("1; the model could not be tried")
    assert process_count.measured(execute.Job(None))[0] == 1


def test_the_report_accounts_for_each_part_of_a_step(monkeypatch):
    monkeypatch.setattr(team, "_LEAST_RATIO", 1e-9)
    monkeypatch.setattr(AgainstOneProcess, "is_rivals_turn", lambda *_: True)
    report = outcome(num_processes=2)[1].report
    assert report.steps == 2
    assert [*report.spent] == [
        "data",
        "forward",
        "backward",
        "exchange",
        "optimizer",
        "tuning",
        "other",
    ]
    assert min(report.spent.values()) > 0
    assert sum(report.spent.values()) <= report.seconds
    assert "mean of 2: data" in str(report)


def test_the_command_describes_the_machine():
    command = [sys.executable, "-m", "nano_accel"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert cpus.name() in text
    assert os.environ["XDG_CACHE_HOME"] in text
    assert ('precision="auto"' in text) == bool(arithmetic.fast_here())
